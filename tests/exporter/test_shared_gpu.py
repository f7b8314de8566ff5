"""Utilization on a shared GPU, whose driver charges each tick to one process."""

import random
import time

import pytest

from nearfit.exporter.allocations import from_state
from nearfit.exporter.averages import WINDOW_SECONDS
from nearfit.exporter.snapshot import join
from nearfit.exporter.usage import Usage
from nearfit.exporter.usage_counters import UsageCounters
from nearfit.host.gpus import Process, Reading
from nearfit.model.pod_names import Names
from nearfit.model.state import NodeState
from tests.support.values import machine
from tests.support.waiting import eventually

ONE = machine([(80, 0)])
NO_NAMES = Names({}, {})


class Exporter:
    """Runs on a fake clock. Process N is alone in a pod whose UID begins with N."""

    def __init__(self, proc_root):
        self.usage, self.counters, self.now = Usage(proc_root, 1), UsageCounters(longest_gap=5), 0
        self.proc_root = proc_root
        for pid in range(1, 8):
            self.move(pid, pod=pid)

    def move(self, pid, pod):
        (self.proc_root / str(pid)).mkdir(exist_ok=True)
        (self.proc_root / f"{pid}/cgroup").write_text(f"0::/kubepods/pod{str(pod) * 32}\n")

    def read(self, busy, seconds=1):
        self.now += seconds
        processes = None if busy is None else tuple(Process(pid, 1, n, n, n) for pid, n in busy.items())
        self.usage.observe(Reading("GPU-0", self.now, {"power_watts": 100}, processes))
        use = self.usage.latest["GPU-0"]
        containers = join(ONE.gpus[0], from_state(NodeState(ONE), NO_NAMES), use, NO_NAMES)
        self.counters.charge(containers, use, NO_NAMES, self.now)
        return {int(container.ref.pod_uid[0]): container for container in containers}


@pytest.fixture
def exporter(tmp_path):
    return Exporter(tmp_path)


def test_seven_busy_containers_never_read_as_idle_and_their_counters_have_every_tick(exporter):
    chance, pids = random.Random(1), range(1, 8)
    seconds = [chance.choices(pids, k=5) for _ in range(600)]
    exporter.read(dict.fromkeys(pids, 0))

    frames = [exporter.read({pid: 20 * ticks.count(pid) for pid in pids}) for ticks in seconds]

    gauges = [container.busy for containers in frames[WINDOW_SECONDS:] for container in containers.values()]
    assert 0 < min(gauges) < max(gauges) < 0.35
    for pid, container in frames[-1].items():
        worked = sum(ticks.count(pid) for ticks in seconds) / 5
        assert (container.busy_seconds, container.energy) == pytest.approx((worked, 100 * worked))


def test_the_gauges_reach_zero_one_window_after_the_work_and_the_counter_stops_at_once(exporter):
    for _ in range(31):
        exporter.read({1: 90})

    containers = [exporter.read({1: 0})[1] for _ in range(15)]

    assert [container.busy for container in containers] == [percent / 100 for percent in range(84, -1, -6)]
    assert all(
        container.busy == container.encoder == container.decoder == container.processes[0].busy / 100
        for container in containers
    )
    assert [container.busy_seconds for container in containers] == pytest.approx([27] * 15)


def test_a_little_work_is_not_rounded_to_none(exporter):
    exporter.read({1: 2})
    assert [exporter.read({1: 0})[1].busy for _ in range(15)] == [0.01] * 14 + [0]


def test_an_unknown_sample_shows_as_unknown_and_stays_out_of_the_mean(exporter):
    exporter.read({1: 80})
    assert exporter.read({1: None})[1].busy is None
    assert exporter.read(None) == {}
    assert exporter.read({1: 40})[1].busy == 0.6


def test_a_mean_outlasts_neither_a_long_gap_nor_its_process(exporter):
    exporter.read({1: 80, 2: 80, 3: 80})
    exporter.move(2, pod=7)
    assert exporter.read({1: 80, 2: 0})[7].busy == 0
    assert exporter.read({1: 80, 3: 0})[3].busy == 0
    assert exporter.read({1: 10}, seconds=60)[1].busy == 0.1


def test_no_busy_container_flickers_to_zero_on_the_stand_in(rig):
    rig.standin.driver += " one_per_tick=1 stray=0 sample_ms=100"
    pids = [rig.outsider(f"busy-{n}")[1] for n in range(7)]
    holder = f"proc gpu=0 pid={rig.outsider('holder')[1]} mem=1G"
    rig.standin.also(holder, *(f"proc gpu=0 pid={pid} mem=1G sm=15" for pid in pids))
    series = rig.start_exporter().series

    def samples():
        return series("gpu_samples_total", "gpu")["0"]

    eventually(lambda: samples() > 100, 60)
    while samples() < 150:
        busy = series("container_gpu_utilization_ratio", "pod")
        assert busy.pop("holder") == 0
        assert len(busy) == 7 and min(busy.values()) > 0
        assert sum(busy.values()) == pytest.approx(1, abs=0.07)
        time.sleep(0.2)

    # The GPU draws 70 W, so its energy tells how long it has been fully busy.
    worked, energy = (series(f"container_gpu_{n}_total", "pod") for n in ("busy_seconds", "energy_joules"))
    assert worked["holder"] == 0
    assert sum(energy.values()) / sum(worked.values()) == pytest.approx(70, rel=0.1)
