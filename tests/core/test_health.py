import pytest

from nearfit.model.health import Health, HealthSignals
from nearfit.model.labels import node_labels
from nearfit.model.machine import Gpu, Machine
from tests.support.node import GIB

WELL = HealthSignals(0, 0, 0)


def time_to_recover(health, raised):
    health.on_xid(74, raised)
    seconds = 0
    while health.fault:
        seconds += 1
        health.on_reading(WELL, raised + seconds)
    return seconds


def test_only_a_reading_from_after_the_quiet_period_ends_an_incident():
    health = Health(60)
    health.on_xid(74, 0)
    health.on_xid(119, 50)
    health.on_reading(WELL, 109)
    assert health.fault == "it raised Xid 74"
    health.on_reading(WELL, 110)
    assert health.fault == ""


def test_each_relapse_doubles_the_wait_up_to_a_limit_and_is_forgotten_in_time():
    health, now, waits = Health(1), 0, []
    for _ in range(9):
        waits.append(time_to_recover(health, now))
        now += waits[-1] + 5
    assert waits == [1, 2, 4, 8, 16, 32, 64, 64, 64]
    assert time_to_recover(health, now + 64) == 1


def test_a_reset_ends_an_incident_at_once():
    lost, reset = Health(60), Health(60)
    for health in (lost, reset):
        health.on_reading(HealthSignals(0), 0)
        health.on_xid(48, 0)
    lost.on_loss()
    reset.on_reading(HealthSignals(2), 1)
    for health in (lost, reset):
        health.on_reading(HealthSignals(0), 2)
        assert health.fault == ""


@pytest.mark.parametrize(
    ("signals", "fault"),
    [
        (HealthSignals(1, 0, None), "needs a reset"),
        (HealthSignals(0, 1, 0), "needs replacing"),
        (HealthSignals(0, 0, 1), "asks for its reset"),
        (HealthSignals(0, 0, 2), "asks for a reboot"),
    ],
)
def test_neither_time_nor_a_failing_query_cures_what_the_driver_reported(signals, fault):
    health = Health(60)
    health.on_reading(signals, 0)
    health.on_reading(HealthSignals(), 10_000)
    assert fault in health.fault


def test_an_error_that_the_driver_contained_costs_one_quiet_period():
    health = Health(60)
    health.on_reading(HealthSignals(3, 0, 0), 0)
    assert health.fault == ""
    health.on_reading(HealthSignals(4, 0, 0), 1)
    assert "uncorrectable" in health.fault
    health.on_reading(HealthSignals(4, 0, 0), 61)
    assert health.fault == ""


@pytest.mark.parametrize(
    ("models", "label"),
    [
        (["NVIDIA H100 80GB HBM3"] * 2, "NVIDIA-H100-80GB-HBM3"),
        (["(é) Tesla/T4 (x)", ""], "Tesla-T4-x"),
        (["x" * 62 + " y"], "x" * 62),
        (["A", "B"], "mixed"),
        (["!"], "unknown"),
    ],
)
def test_a_model_becomes_a_valid_label(models, label):
    gpus = tuple(Gpu(f"GPU-{i}", i, None, (39 + 40 * i) * GIB, name=name) for i, name in enumerate(models))
    assert node_labels(Machine(gpus)) == {
        "nearfit.io/gpu-model": label,
        "nearfit.io/gpu-count": str(len(models)),
        "nearfit.io/gpu-memory-gib": str(40 * len(models) - 1),
    }


def test_labels_go_only_once_the_driver_has_said_that_there_is_no_gpu():
    assert (node_labels(Machine(complete=False)), node_labels(Machine())) == (None, {})
