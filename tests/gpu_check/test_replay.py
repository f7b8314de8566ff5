"""Replays recordings of NVML's raw replies. The first line of each says where it came from."""

from pathlib import Path

import pytest

from nearfit.model.units import GIB
from tests.support.replay import disagreements, load, replay

RECORDINGS = Path(__file__).parents[1] / "fixtures/nvml"
STAGES = ["An idle process", "One busy process", "Two busy processes"]


@pytest.mark.parametrize("path", sorted(RECORDINGS.glob("*.jsonl")), ids=lambda path: path.stem)
def test_a_recording_reads_as_nvidia_smi_did(path):
    header, first, *_ = recording = load(path)

    found = replay(recording)

    assert (header["source"] == "stand-in") == path.stem.startswith("stand-in")
    assert (found.driver, found.device.uuid) == (header["driver"], first["uuid"])
    assert list(found.stages) == STAGES
    assert disagreements(found) == set()


@pytest.fixture
def recording():
    return load(RECORDINGS / "stand-in.jsonl")


def calls(recording, name):
    return [call for step in recording[1:] for call in step["calls"] if call["call"].startswith(name)]


def test_profiling_values_and_the_cap_are_replayed_too(recording):
    found = replay(recording)
    assert [samples[-1].values["engine_active_ratio"] for samples in found.stages.values()] == [0, 1, 1]
    assert found.cap == 2 * GIB


def test_process_entries_of_another_size_are_noticed(recording):
    """Early R535 drivers wrote entries of 32 bytes instead of 24."""
    for call in calls(recording, "nvmlDeviceGetComputeRunningProcesses"):
        if entries := call["args"][2]:
            raw = bytes.fromhex(entries["out"])
            entries["out"] = bytes(8).join(raw[at : at + 24] for at in range(0, len(raw), 24)).hex()

    assert {stage for stage, _ in disagreements(replay(recording))} == set(STAGES[1:])


def test_a_reply_in_another_unit_is_noticed(recording):
    for call in calls(recording, "nvmlDeviceGetPowerUsage"):
        call["args"][1]["out"] = bytes([70]).hex()

    assert disagreements(replay(recording)) == {(stage, "power.draw") for stage in STAGES}
