"""The metrics of `nearfit scheduler`. Collectors read the scheduler's state, so scrapes run on its loop."""

import functools
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence

import prometheus_client
from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from nearfit.runtime.metrics import DurationHistogram
from nearfit.scheduler.cache.cluster import Cache
from nearfit.scheduler.dispatcher.membership import Membership
from nearfit.scheduler.dispatcher.service import DispatcherService
from nearfit.scheduler.queue.manager import QueueStats
from nearfit.scheduler.queue.workload import State

_MOST_PLUGIN_SAMPLES = 1000
_WAIT_BUCKETS = (0.1, 1, 5, 30, 120, 600, 3600, 21600, 86400)


def _family(name: str, help: str, labels: Sequence[str], samples: Mapping[tuple[str, ...], float]) -> Metric:
    family = (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(
        name, help, labels=labels
    )
    for values, value in samples.items():
        family.add_metric(values, value)
    return family


class CallMetrics:
    """The count and the duration of kube-scheduler's calls."""

    def __init__(self, registry: CollectorRegistry) -> None:
        calls = prometheus_client.Counter(
            "nearfit_scheduler_calls",
            "Calls from kube-scheduler, by verb and result.",
            ["verb", "result"],
            registry=registry,
        )
        durations = DurationHistogram(
            "nearfit_scheduler_call_duration_seconds",
            "How long kube-scheduler's calls took.",
            ["verb"],
            registry=registry,
        )
        # Looking up a series costs more than updating it.
        self._calls, self._durations = functools.cache(calls.labels), functools.cache(durations.labels)

    def observe(self, verb: str, result: str, seconds: float) -> None:
        self._calls(verb, result).inc()
        self._durations(verb).observe(seconds)


class PluginMetrics:
    """The durations of plugins' steps. A call only appends to a buffer, which is flushed once a second."""

    def __init__(self, registry: CollectorRegistry) -> None:
        durations = DurationHistogram(
            "nearfit_scheduler_plugin_duration_seconds",
            "How long a sample of the scheduling plugins' steps took.",
            ["step", "plugin"],
            registry=registry,
        )
        self._durations = functools.cache(durations.labels)
        self._buffer: deque[tuple[str, str, float]] = deque(maxlen=_MOST_PLUGIN_SAMPLES)

    def record(self, step: str, plugin: str, seconds: float) -> None:
        """When the buffer is full, the oldest sample is dropped."""
        self._buffer.append((step, plugin, seconds))

    def flush(self) -> None:
        while self._buffer:
            step, plugin, seconds = self._buffer.popleft()
            self._durations(step, plugin).observe(seconds)


def wait_observer(registry: CollectorRegistry) -> Callable[[str, float], None]:
    """Returns the callback through which the queue reports how long a workload waited."""
    waits = DurationHistogram(
        "nearfit_dispatcher_wait_seconds",
        "The time from a workload's creation to its reservation.",
        ["kind"],
        buckets=_WAIT_BUCKETS,
        registry=registry,
    )
    return lambda kind, seconds: waits.labels(kind).observe(seconds)


class CacheCollector(Collector):
    def __init__(self, cache: Cache, victims: Callable[[], int]) -> None:
        self._cache, self._victims = cache, victims

    def collect(self) -> Iterator[Metric]:
        cache = self._cache
        usable = sum(node.state is not None for node in cache.nodes.values())
        yield _family(
            "nearfit_scheduler_nodes",
            "Nodes, by whether their published state is usable.",
            ["books"],
            {("usable",): usable, ("unusable",): len(cache.nodes) - usable},
        )
        pods: dict[tuple[str, ...], float] = {
            ("waiting",): len(cache.waiting),
            ("reserved",): len(cache.reservations),
            ("nominated",): len(cache.nominations),
        }
        yield _family("nearfit_scheduler_pods", "Pods that are not yet bound, by state.", ["state"], pods)
        yield _family(
            "nearfit_scheduler_victims_total", "Pods chosen for preemption.", [], {(): self._victims()}
        )


class DispatcherCollector(Collector):
    def __init__(self, service: DispatcherService, membership: Membership, stats: QueueStats) -> None:
        self._service, self._membership, self._stats = service, membership, stats

    def collect(self) -> Iterator[Metric]:
        service, now = self._service, self._service.clock()
        live = self._membership.planners.live(now)
        yield _family(
            "nearfit_dispatcher_leader",
            "1 if this process is the dispatcher.",
            [],
            {(): service.elector.is_leader},
        )
        yield _family("nearfit_dispatcher_planners", "Planners whose Lease is current.", [], {(): len(live)})
        yield _family(
            "nearfit_dispatcher_planner_up",
            "1 while the planner renews its Lease.",
            ["planner"],
            {(planner,): planner in live for planner in self._membership.known_planners.values()},
        )
        if service.dispatcher:
            workloads = service.dispatcher.manager.workloads.values()
            found = Counter((workload.state, workload.kind) for workload in workloads)
            yield _family(
                "nearfit_dispatcher_units",
                "Workloads, which are gated pods and gangs, by state.",
                ["state", "kind"],
                {(state.value, kind): found[state, kind] for state in State for kind in ("gang", "pod")},
            )
            created = (workload.waiting[0].created for workload in workloads if workload.is_waiting)
            yield _family(
                "nearfit_dispatcher_longest_wait_seconds",
                "The age of the oldest waiting workload.",
                [],
                {(): max(0, now - min(created, default=now))},
            )
        results = Counter[tuple[str, ...]]()
        for (planner, result), count in self._stats.dispatches.items():
            results["remote" if planner else "own", result] += count
        yield _family(
            "nearfit_dispatcher_dispatches_total",
            "Attempts to place a workload, by who planned and by result.",
            ["planner", "result"],
            results,
        )
        yield _family(
            "nearfit_dispatcher_gang_failures_total",
            "Attempts in which a gang released its reservations, by reason.",
            ["reason"],
            {(reason,): count for reason, count in self._stats.failures.items()},
        )
