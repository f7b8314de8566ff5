import errno
import json
import os
from pathlib import Path

import pytest

from nearfit.formats import checkpoint
from nearfit.model.allocation import SLICES, WHOLE_GPUS, Allocation, DeviceShare
from nearfit.model.errors import NearfitError
from nearfit.node.manager.store import Busy, StateStore
from tests.support.node import GIB, HOST, MEMORY, PERCENT
from tests.support.rigs import gpus_of
from tests.support.values import signed

FORMAT_1 = (Path(__file__).parents[1] / "fixtures/checkpoint-1.json").read_bytes()


def test_format_1_opens_whole():
    state = checkpoint.decode(FORMAT_1)

    slices = (
        DeviceShare("fetch", ("GPU-0",), 30 * GIB, 0),
        DeviceShare("main", ("GPU-0", "GPU-1"), 19 * GIB, 25),
    )
    concurrency_groups = (frozenset({"fetch"}), frozenset({"main"}))
    assert state.of(SLICES) == {
        "pod-a": Allocation("pod-a", slices, {0: 16 * GIB, 8: 16 * GIB}, concurrency_groups, "boot-1"),
        "pod-b": Allocation("pod-b", (), {8: GIB}, (), "boot-0"),
    }
    assert state.of(WHOLE_GPUS) == {
        "pod-c": Allocation(
            "pod-c", (DeviceShare.of_whole("main", ["GPU-2"]),), boot_id="boot-1", source=WHOLE_GPUS
        )
    }
    assert list(state.waiting.items()) == [("pod-z", "older"), ("pod-d", "newer")]
    assert state.unaccounted == {"pod-e"}
    assert checkpoint.encode(state) == FORMAT_1 == signed(FORMAT_1)


def test_no_cut_and_no_flipped_bit_goes_unnoticed():
    for at in range(len(FORMAT_1)):
        flipped = FORMAT_1[:at] + bytes([FORMAT_1[at] ^ 1 << at % 8]) + FORMAT_1[at + 1 :]
        for content in (flipped, FORMAT_1[:at]):
            with pytest.raises((checkpoint.Damaged, checkpoint.NotOurs)):
                checkpoint.decode(content)


def test_it_shows_each_numa_nodes_books_and_each_gpus_grants(desk):
    desk.start()
    pod = desk.run("a", {MEMORY: 19, PERCENT: 25, HOST: 32})

    stored = json.loads((desk.host.state / "checkpoint.json").read_text())

    assert (stored["version"], stored["policy"]) == (1, "gpu-local")
    sizes = {"total": 65, "hugepages": 0, "reserved": 1, "allocatable": 64, "allocated": 32, "free": 32}
    assert stored["numa"][0] == {"id": 0, "pods": {pod.uid: 32 * GIB}} | {
        k: v * GIB for k, v in sizes.items()
    }
    assert stored["gpus"][0]["grants"] == [
        {"pod_uid": pod.uid, "container": "main", "memory": 19 * GIB, "percent": 25, "whole": False}
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"version": 2, "anything": "else"}', "format 2, but this release reads up to 1"),
        (b'{"anything": "else", "version": 7}', "format 7, but this release reads up to 1"),
        (signed(FORMAT_1.replace(b"gpu-local", b"another")), "the policy 'another'"),
    ],
    ids=["newer", "newer and reordered", "policy"],
)
def test_another_releases_file_is_refused_untouched(tmp_path, content, message):
    (tmp_path / "checkpoint.json").write_bytes(content)

    with pytest.raises(NearfitError, match=f"{message}.*Run the release that wrote it"):
        StateStore(tmp_path)

    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"checkpoint.json": content}


def test_there_is_one_writer_at_a_time(tmp_path):
    first = StateStore(tmp_path)
    with pytest.raises(Busy):
        StateStore(tmp_path)
    first.close()
    StateStore(tmp_path).close()


def test_a_decision_is_one_synced_write_and_idleness_none(desk, monkeypatch):
    desk.start()
    synced, fsync = [], os.fsync
    monkeypatch.setattr(
        os, "fsync", lambda fd: (synced.append(os.readlink(f"/proc/self/fd/{fd}")), fsync(fd))
    )

    pod = desk.run("a", {MEMORY: 19, PERCENT: 25, HOST: 32})
    desk.kubelet.start_containers(pod)
    for _ in range(5):
        desk.tick(10)

    assert synced == [f"{desk.host.state}/.checkpoint.json.tmp", str(desk.host.state)]


def test_a_failed_write_fails_the_call_and_books_nothing(desk, monkeypatch):
    def full(fd):
        raise OSError(errno.ENOSPC, "No space left on device")

    desk.start()
    old = desk.run("old", {MEMORY: 10})
    stored = (desk.host.state / "checkpoint.json").read_bytes()
    specs = set(desk.host.cdi.iterdir())
    new = desk.kubelet.admit("new", {"main": {MEMORY: 19, HOST: 32}})

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(NearfitError, match="No space left on device"):
            desk.kubelet.start_containers(new)
        desk.tick()
        desk.kubelet.start_containers(old)

    assert list(desk.state.of(SLICES)) == [old.uid]
    assert (desk.host.state / "checkpoint.json").read_bytes() == stored
    assert (desk.mems(new), set(desk.host.cdi.iterdir())) == ("", specs)
    assert "No space left" in desk.warnings()
    desk.kubelet.start_containers(new)
    assert gpus_of(new) == [0]
