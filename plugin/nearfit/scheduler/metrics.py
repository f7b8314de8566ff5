"""The series of `nearfit scheduler`."""

from collections import Counter
from collections.abc import Iterator

from nearfit.runtime.exposition import family, histogram, labels
from nearfit.scheduler.dispatcher.service import Service
from nearfit.scheduler.extender.recorder import Recorder
from nearfit.scheduler.framework.cluster import Cluster
from nearfit.scheduler.queue.board import Counts
from nearfit.scheduler.queue.units import State


def of_extender(recorder: Recorder, cluster: Cluster, victims: int) -> Iterator[str]:
    name = "nearfit_scheduler_{}".format
    calls = [(labels(verb=verb, result=result), count) for (verb, result), count in recorder.results.items()]
    yield from family(name("calls_total"), "kube-scheduler's calls.", calls)
    yield from histogram(name("call_duration_seconds"), "How long they took.", ("verb",), recorder.verbs)
    steps = ("step", "plugin")
    yield from histogram(
        name("plugin_duration_seconds"), "A sample of plugins' steps.", steps, recorder.plugins
    )
    usable = sum(node.state is not None for node in cluster.nodes.values())
    nodes = [(labels(books="usable"), usable), (labels(books="unusable"), len(cluster.nodes) - usable)]
    yield from family(name("nodes"), "Nodes, by their books.", nodes)
    counts = len(cluster.waiting), len(cluster.reservations), len(cluster.nominations)
    pods = zip((labels(state=state) for state in ("waiting", "reserved", "nominated")), counts, strict=True)
    yield from family(name("pods"), "Pods not yet bound.", pods)
    yield from family(name("victims_total"), "Pods chosen for preemption.", [("", victims)])


def of_dispatcher(service: Service, counts: Counts) -> Iterator[str]:
    name, now = "nearfit_dispatcher_{}".format, service.leases.clock()
    yield from family(name("leader"), "1 if this process is the dispatcher.", [("", service.leases.leads)])
    live = service.leases.planners.live(now)
    yield from family(name("planners"), "Planners whose Lease is current.", [("", len(live))])
    ups = [(labels(planner=planner), planner in live) for planner in service.leases.known_planners]
    yield from family(name("planner_up"), "1 while the planner renews its Lease.", ups)
    if service.dispatcher:
        units = service.dispatcher.board.units.values()
        found = Counter((unit.state, "gang" if unit.gang else "pod") for unit in units)
        depths = [
            (labels(state=state, kind=kind), found[state, kind])
            for state in State
            for kind in ("gang", "pod")
        ]
        yield from family(name("units"), "Gated pods and gangs.", depths)
        oldest = min(
            (u.waiting[0].created for u in units if u.waiting and u.state is not State.RUNNING), default=now
        )
        yield from family(
            name("longest_wait_seconds"), "The oldest waiting unit's age.", [("", max(0, now - oldest))]
        )
    yield from histogram(
        name("wait_seconds"), "From a unit's creation to its reservation.", ("kind",), counts.waits
    )
    results = Counter[tuple[str, str]]()
    for (planner, result), count in counts.dispatches.items():
        results["remote" if planner else "own", result] += count
    plans = [(labels(planner=planner, result=result), count) for (planner, result), count in results.items()]
    yield from family(name("dispatches_total"), "Units given to a planner.", plans)
    failures = [(labels(reason=reason), count) for reason, count in counts.failures.items()]
    yield from family(name("gang_failures_total"), "Tries in which a gang gave up its room.", failures)
