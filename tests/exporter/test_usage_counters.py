"""Attribution and the chargeback counters, with a fake clock."""

import os
import time
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nearfit.exporter.allocations import from_state
from nearfit.exporter.snapshot import join
from nearfit.exporter.usage import GpuUse, Usage
from nearfit.exporter.usage_counters import UsageCounters
from nearfit.host.cgroup_names import Owner
from nearfit.host.gpus import Process, Reading
from nearfit.model.pod_names import Names, PodName
from nearfit.model.state import NodeState
from tests.support.values import ask, filled, machine, request

ONE = machine([(80, 0)])


class Meter:
    """Pods are `pod-0`, `pod-1` and so on; each has the container `main`, whose ID is `id-0`, `id-1`."""

    def __init__(self, state):
        self.state, self.now, self.joules = state, 0, 0
        self.counters = UsageCounters(longest_gap=5)
        pods = {f"pod-{n}": PodName("ns", f"p{n}") for n in range(4)}
        self.names = Names(pods, {f"id-{n}": (f"pod-{n}", "main") for n in range(4)})

    def step(self, busy, seconds=1, watts=100, counter=True, answer=True):
        self.now += seconds
        self.joules += watts * seconds
        owners = {Owner(f"pod-{n}", f"id-{n}"): [Process(n, 1, percent)] for n, percent in busy.items()}
        values = {"energy_joules_total": self.joules} if counter else {"power_watts": watts}
        values["utilization_ratio"] = min(100, sum(filter(None, busy.values()))) / 100
        use = GpuUse(Reading("GPU-0", self.now, values, ()), owners, [], 1) if answer else None
        containers = join(ONE.gpus[0], from_state(self.state, self.names), use, self.names)
        self.counters.charge(containers, use, self.names, self.now)
        return {
            (r.ref.pod, r.ref.container): (r.assigned_seconds, r.busy_seconds, r.energy) for r in containers
        }

    def run(self, steps, busy, **options):
        return [self.step(busy, **options) for _ in range(steps)][-1]


@pytest.mark.parametrize("counter", [True, False])
def test_allocated_time_follows_the_larger_share_and_energy_the_work(counter):
    meter = Meter(filled(ONE, request(ask(8, 25)), request(ask(40, 10))))
    totals = meter.run(11, {0: 60, 2: 20}, counter=counter)
    assert totals == {
        ("p0", "main"): pytest.approx((2.5, 6, 750)),
        ("p1", "main"): (5, 0, 0),
        ("p2", "main"): pytest.approx((None, 2, 250)),
    }


def test_an_idle_gpus_energy_goes_by_allocation_and_the_rest_is_not_charged():
    assert Meter(filled(ONE, request(ask(20)))).run(11, {}) == {("p0", "main"): (2.5, 0, 250)}


def test_a_pod_pays_once_for_memory_that_its_init_container_reuses():
    state = filled(ONE, request(ask(40, name="init"), ask(20), concurrency_groups=[["init"], ["main"]]))
    assert sum(assigned for assigned, _, _ in Meter(state).run(11, {}).values()) == pytest.approx(5)


def test_nothing_is_guessed_across_a_gap_but_allocated_time_goes_on():
    meter = Meter(filled(ONE, request(ask(40))))
    meter.run(3, {0: 100})
    meter.run(10, {}, answer=False)
    meter.step({0: 100})
    assert meter.step({0: 100}, seconds=60) == {("p0", "main"): (36.5, 2, 200)}


def test_a_jump_in_the_drivers_energy_counter_is_not_charged():
    meter = Meter(filled(ONE, request(ask(40))))
    meter.joules = 9e8
    meter.run(11, {0: 100})
    meter.joules = 0
    assert meter.run(2, {0: 100})["p0", "main"][2] == 1100
    meter.joules = 9e8
    assert meter.run(2, {0: 100})["p0", "main"][2] == 1200


def test_unknown_use_has_no_counter_and_so_never_reads_as_idleness():
    meter = Meter(filled(ONE, request(ask(40))))
    meter.run(3, {0: 100})
    assert meter.step({0: None}) == {("p0", "main"): (1.5, None, None)}
    assert meter.step({0: 100}) == {("p0", "main"): (2, 3, 300)}


def test_allocated_time_from_before_the_pods_name_is_known_is_kept():
    meter = Meter(filled(ONE, request(ask(40))))
    named, meter.names = meter.names, Names({"other": PodName("ns", "other")}, {})
    assert meter.run(5, {}) == {("", "main"): (None, None, None)}
    meter.names = named
    assert meter.step({})["p0", "main"][0] == 2.5


def test_counters_begin_with_the_name_and_include_what_came_before():
    meter = Meter(filled(ONE, request(ask(40))))
    named, meter.names = meter.names, replace(meter.names, containers={})

    early = meter.run(5, {0: 50})
    meter.names = named

    assert early == {("p0", "main"): (2, None, None), ("p0", "id-0"): (None, None, None)}
    assert meter.step({0: 50}) == {("p0", "main"): (2.5, 2.5, 500)}


def test_thousands_of_short_pods_leave_nothing_behind():
    meter = Meter(NodeState(ONE))
    for n in range(3000):
        meter.names = Names(
            {f"pod-{n}": PodName("ns", str(n))}, {f"id-{n}": (f"pod-{n}", "main")} if n % 2 else {}
        )
        assert len(meter.step({n: 10}, seconds=0.01)) == 1
    assert len(meter.counters._counters) == 1


@given(st.lists(st.dictionaries(st.integers(0, 3), st.none() | st.integers(0, 100)), min_size=1, max_size=12))
def test_counters_never_fall_and_never_charge_more_energy_than_the_gpu_used(steps):
    meter, highest = Meter(filled(ONE, request(ask(70, 10)), request(ask(5, 90)))), {}
    for busy in steps:
        for key, totals in meter.step(busy).items():
            before = highest.get(key, [0, 0, 0])
            totals_now = [old if new is None else new for old, new in zip(before, totals, strict=True)]
            assert all(a <= b for a, b in zip(before, totals_now, strict=True))
            highest[key] = totals_now
        assert sum(energy for _, _, energy in highest.values()) <= meter.joules - 100 + 1e-6


def write_process(root, pid, pod, started_ago=1.0, command="python"):
    ticks = int((time.clock_gettime(time.CLOCK_BOOTTIME) - started_ago) * os.sysconf("SC_CLK_TCK"))
    (root / str(pid)).mkdir(exist_ok=True)
    (root / f"{pid}/cgroup").write_text(f"0::/kubepods/pod{pod * 32}/{pod * 64}\n")
    (root / f"{pid}/stat").write_text(f"{pid} ({command}) S{' 0' * 18} {ticks} 0\n")


def observe(usage, *processes, taken_ago=0.0):
    usage.observe(Reading("GPU-0", time.monotonic() - taken_ago, processes=processes))
    use = usage.latest["GPU-0"]
    return {owner.pod[0]: [p.busy for p in found] for owner, found in use.by_owner.items()}, len(
        use.unresolved
    )


def test_a_process_is_not_charged_for_the_last_owner_of_its_pid(tmp_path):
    usage = Usage(tmp_path, 1)
    write_process(tmp_path, 7, "a", command="odd) S 1 (name")
    assert observe(usage, Process(7, 1, 50), taken_ago=5) == ({}, 1)
    assert observe(usage, Process(7, 1, 50)) == ({"a": [50]}, 0)

    write_process(tmp_path, 7, "b", started_ago=0.5)

    assert observe(usage, Process(7, 1, 50)) == ({}, 1)
    assert observe(usage, Process(7, 1, 50)) == ({"b": [50]}, 0)


def test_mps_clients_are_not_called_idle_while_their_server_is_busy(tmp_path):
    usage = Usage(tmp_path, 1)
    write_process(tmp_path, 1, "a", command="nvidia-cuda-mps")
    write_process(tmp_path, 2, "b")
    client = Process(2, 1, 0, mps=True)
    assert observe(usage, Process(1, 1, 80), client)[0] == {"a": [80], "b": [None]}
    assert observe(usage, Process(1, 1, 0), client)[0] == {"a": [0], "b": [0]}
