"""Our parsers give a value or a clear error, whatever they are given. The seeds are fixed."""

import contextlib
import json
import re
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nearfit.config.node import OPTIONS
from nearfit.formats import checkpoint
from nearfit.formats.status import report
from nearfit.host.cgroup_names import owner_of
from nearfit.model.allocation import SLICES
from nearfit.model.errors import NearfitError
from nearfit.model.pod_names import Names
from nearfit.model.quantities import parse_quantity
from nearfit.model.units import parse_id_list
from tests.support.mutation import mutate
from tests.support.node import HOST, MEMORY, PERCENT, WHOLE
from tests.support.values import signed

UID, ID = "11111111-2222-4333-8444-555555555555", "c" * 64
ON_A_DESK = settings(max_examples=250, suppress_health_check=[HealthCheck.function_scoped_fixture])


def made_of(*pieces):
    return st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=12).map("".join)


NUMBERS = made_of(
    *[
        "0",
        "1",
        "7",
        "65535",
        "99999999999999999999",
        "-",
        ",",
        ".",
        "=",
        "e",
        "E+",
        "Gi",
        "Mi",
        "k",
        "m",
        "s",
        "h",
        ":",
        "[",
        "]",
        "nan",
        "inf",
        "²",
        "٣",
        "\x00",
        "�",
    ],
    " ",
    "\n",
)


def assert_clear(error):
    assert str(error).isprintable() and 0 < len(str(error)) < 600


@settings(max_examples=600)
@given(NUMBERS)
def test_settings_and_lists_of_cpus(text):
    for parse in (parse_id_list, parse_quantity, *(option.parse for option in OPTIONS.values())):
        try:
            parse(text)
        except NearfitError as error:
            assert_clear(error)


@given(st.frozensets(st.integers(0, 40)))
def test_a_list_of_cpus_reads_as_the_kernel_wrote_it(cpus):
    runs = re.finditer("1+", "".join("01"[cpu in cpus] for cpu in range(41)))
    text = ",".join(f"{run.start()}" + f"-{run.end() - 1}" * (len(run[0]) > 1) for run in runs)
    assert parse_id_list(text + "\n") == cpus


@settings(max_examples=600)
@given(
    made_of(
        "0::",
        "3:cpuset:",
        "/",
        "\n",
        ":",
        "-",
        "kubepods",
        "pod",
        UID,
        UID.replace("-", "_"),
        ID,
        ".slice",
        ".scope",
        "crio-conmon-",
        "..",
    )
)
def test_cgroup_lines_name_only_what_they_hold(text):
    pod, container = owner_of(text)
    assert pod is None or f"pod{pod}" in text.replace("_", "-")
    assert container is None or (container in text and len(container) == 64)


@pytest.mark.parametrize("piece", ["-", "1", "1,", "0-9,", " ", "1s", "/", "-pod", "a-", "c", "\n"])
def test_a_huge_input_ends(piece):
    """Any pattern that backtracked would run into the test's timeout."""
    text = piece * 100_000 + "!"
    assert owner_of(f"0::/{text}") == (None, None)
    for parse in (parse_id_list, parse_quantity, *(option.parse for option in OPTIONS.values())):
        with contextlib.suppress(NearfitError):
            parse(text)


@ON_A_DESK
@given(st.data())
def test_our_checkpoint_with_a_valid_checksum_over_nonsense(desk, data):
    sample = data.draw(st.sampled_from(sorted(Path(__file__).parent.glob("fixtures/checkpoint-*.json"))))
    content = signed(mutate(data, json.loads(sample.read_text())))
    try:
        state = checkpoint.decode(content)
    except (checkpoint.Damaged, checkpoint.NotOurs) as error:
        assert_clear(error)
        return
    report(state, Names({}, {}), list(state.overcommitments()), None)
    desk.host.state.mkdir(exist_ok=True)
    (desk.host.state / "checkpoint.json").write_bytes(content)
    desk.start()
    assert checkpoint.decode((desk.host.state / "checkpoint.json").read_bytes()).of(SLICES) == desk.state.of(
        SLICES
    )


@given(st.binary(max_size=40) | st.sampled_from([b"[" * 100_000, b'{"version":' + b"9" * 5000 + b"}"]))
def test_our_checkpoint_from_any_bytes(content):
    with pytest.raises((checkpoint.Damaged, checkpoint.NotOurs)) as error:
        checkpoint.decode(content)
    assert_clear(error.value)


@pytest.fixture
def busy_desk(desk):
    desk.start(whole_gpus="1")
    desk.steady = desk.run("a", {MEMORY: 2, PERCENT: 1, HOST: 1})
    desk.new = desk.kubelet.admit("b", {"main": {MEMORY: 2}, "whole": {WHOLE: 1}})
    desk.paths = desk.host.plugins / "kubelet_internal_checkpoint", desk.host.state / "checkpoint.json"
    desk.contents = [path.read_bytes() for path in desk.paths]
    desk.specs = set(desk.host.cdi.iterdir())
    return desk


@ON_A_DESK
@given(st.data())
def test_the_kubelets_checkpoint_never_costs_a_running_pod_its_grant(busy_desk, data):
    desk, (theirs, ours) = busy_desk, busy_desk.contents
    for spec in set(desk.host.cdi.iterdir()) - desk.specs:
        spec.unlink()
    desk.paths[0].write_bytes(
        mutate(data, json.loads(theirs))[: data.draw(st.sampled_from([None] * 9 + [99]))]
    )
    desk.paths[1].write_bytes(ours)

    desk.start()
    try:
        desk.plugin.prepare(MEMORY, frozenset(desk.new.held["main"][MEMORY][0]))
    except NearfitError as error:
        assert_clear(error)

    assert desk.state.of(SLICES)[desk.steady.uid] == checkpoint.decode(ours).of(SLICES)[desk.steady.uid]
    assert not list(desk.state.overcommitments())
