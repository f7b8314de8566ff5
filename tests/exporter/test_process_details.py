"""The details that `nearfit top` shows, read from real processes."""

import os
import threading

import pytest

from nearfit.config.node import load_settings
from nearfit.exporter.process_details import WORKERS, ProcessInspector
from tests.support.processes import MIB, hang, link_process, real_process, release
from tests.support.waiting import eventually


@pytest.fixture
def inspector(tmp_path, tasks):
    return ProcessInspector(load_settings({"proc-root": str(tmp_path)}, {}), tasks)


def test_it_reads_each_processs_memory_and_cpu_under_the_proc_root(tmp_path, inspector):
    with real_process(mib=64, spins=True) as busy, real_process() as idle:
        link_process(tmp_path, 7, busy)
        link_process(tmp_path, 8, idle)

        def inspect():
            names, details = inspector.inspect([7, 8, 9])
            assert details[7].cpu_percent > 0
            return names, details

        names, details = eventually(inspect)

    assert names[7] == "trainer" and details.keys() == {7, 8}
    assert details[8].resident_bytes < 64 * MIB < details[7].resident_bytes
    assert details[8].cpu_percent == 0


def test_the_user_has_the_hosts_name_or_else_the_uid(tmp_path, inspector):
    uid, etc = os.getuid(), tmp_path / "1/root/etc"
    with real_process() as pid:
        link_process(tmp_path, 7, pid)
        assert eventually(lambda: inspector.inspect([7])[1])[7].user == str(uid)

        # The link is absolute, so it must be followed within the host's root.
        (etc / "static").mkdir(parents=True)
        (etc / "passwd").symlink_to("/etc/static/passwd")
        lines = f"odd\n\nother:x:{uid + 1}:0::/:\nalice:x:{uid}:0::/:\nalias:x:{uid}:0::/:\n"
        (etc / "static/passwd").write_bytes(b"\xff\n" + lines.encode())
        eventually(lambda: inspector.inspect([7])[1][7].user == "alice")


@pytest.mark.parametrize("file", ["stat", "statm"])
def test_a_process_whose_read_hangs_costs_only_its_own_details_until_it_returns(tmp_path, inspector, file):
    with real_process() as pid:
        link_process(tmp_path, 7, pid)
        link_process(tmp_path, 8, pid)
        hang(tmp_path / f"7/{file}")
        try:
            for _ in range(WORKERS + 1):
                assert 7 not in inspector.inspect([7])[1]
            eventually(lambda: inspector.inspect([7, 8])[1].keys() == {8})
        finally:
            release(tmp_path / f"7/{file}", pid)
        eventually(lambda: inspector.inspect([7, 8])[1].keys() == {7, 8})


def test_many_hanging_processes_cost_no_reply_and_a_fixed_number_of_threads(tmp_path, inspector):
    pids, before = range(10, 10 + 3 * WORKERS), set(threading.enumerate())
    with real_process() as real:
        for pid in pids:
            link_process(tmp_path, pid, real)
            hang(tmp_path / f"{pid}/statm")
        try:
            assert [inspector.inspect(pids)[1] for _ in range(5)] == [{}] * 5
            assert len(set(threading.enumerate()) - before) == WORKERS
        finally:
            for pid in pids:
                release(tmp_path / f"{pid}/statm", real)
        eventually(lambda: inspector.inspect(pids)[1].keys() == set(pids))
