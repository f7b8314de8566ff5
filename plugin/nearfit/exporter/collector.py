"""Joins the allocations, the GPU readings and the pods' names into a snapshot, once in each interval."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import replace
from typing import Protocol

from nearfit.config.exporter import ExporterSettings
from nearfit.exporter.allocations import ContainerRef, GpuAllocation, GpuAllocations
from nearfit.exporter.numa_stats import NumaStats
from nearfit.exporter.snapshot import (
    ContainerUsage,
    GpuSnapshot,
    NumaSnapshot,
    PodUsage,
    QrmContainer,
    Snapshot,
    join,
)
from nearfit.exporter.usage import GpuUse, Usage
from nearfit.exporter.usage_counters import UsageCounters
from nearfit.host.gpus import IMPOSSIBLE, GpuSource, Reading
from nearfit.host.pod_logs import ContainerNameCache
from nearfit.kube.pods import NodePods
from nearfit.model.allocation import QRM, SLICES
from nearfit.model.limits import UNLIMITED, InForce, Limit, ShareSample
from nearfit.model.machine import Gpu
from nearfit.model.pod_names import Names
from nearfit.model.state import NodeState
from nearfit.model.units import WHOLE_PERCENT, GpuUuid, PodUid, as_ranges
from nearfit.placement.qrm.sets import Sets, entries_of
from nearfit.runtime.tasks import TaskRunner

log = logging.getLogger(__name__)

_LONGEST_PERIOD = 1.0
# Sampling is aligned to the interval. A snapshot taken this far into an interval has all its readings.
_SNAPSHOT_OFFSET = 0.3
_STUCK_SECONDS = 120
_LONGEST_WAIT = 0.5


class AllocationView(Protocol):
    """The source of allocations: the node's own state, or the kubelet's list for other plugins."""

    @property
    def has_node_state(self) -> bool: ...
    def state(self) -> NodeState: ...
    def allocations(self, state: NodeState, names: Names, live: Set[PodUid] | None) -> GpuAllocations: ...
    def in_force(self, sample: ShareSample) -> InForce: ...
    def overruns(self) -> Set[tuple[GpuUuid, ContainerRef]]: ...
    def sources(self) -> Mapping[str, bool]: ...
    def warnings(self) -> Iterable[str]: ...


def _is_reliable(reading: Reading) -> bool:
    return reading.processes_reliable and reading.failures.get("process_memory") != IMPOSSIBLE


def _is_watched(container: ContainerUsage, allocation: GpuAllocation, use: GpuUse | None) -> bool:
    """`use` is None unless the reading is reliable. The watchdog checks only slices."""
    if allocation.gpu_slice is None or use is None or container.memory_used is None:
        return False
    return bool(container.processes) or not use.has_hidden_processes


class Collector:
    def __init__(
        self,
        settings: ExporterSettings,
        source: GpuSource,
        usage: Usage,
        view: AllocationView,
        api: NodePods | None,
    ) -> None:
        self._settings, self._source, self._usage, self._view, self._api = settings, source, usage, view, api
        self._names = ContainerNameCache(settings.log_root)
        self._numa_stats = NumaStats(settings.cgroup_root, settings.sample_interval)
        self._counters: dict[GpuUuid, UsageCounters] = {}
        self.subscribers: list[Callable[[Snapshot], None]] = []
        """Each subscriber is called with every new snapshot, on the collector's thread."""
        self._pods_from: tuple[object, ...] = ()
        self._wake, self._done = threading.Event(), threading.Condition()
        self._measure()

    def start(self, tasks: TaskRunner) -> None:
        tasks.on_stop(self._wake.set)
        tasks.start("collector", lambda: self._run(tasks))

    def snapshot(self) -> Snapshot:
        """Returns the latest snapshot.

        If the node's state has changed since, it briefly waits for a new one.
        """
        if self._view.has_node_state and self._view.state() is not self._state:
            asked = time.monotonic()
            self._wake.set()
            with self._done:
                self._done.wait_for(lambda: self._measured >= asked, _LONGEST_WAIT)
        return self._snapshot

    def not_alive(self) -> list[str]:
        silent = time.monotonic() - self._measured
        return [f"the metrics have not been updated for {silent:.0f} s"] if silent > _STUCK_SECONDS else []

    def _run(self, tasks: TaskRunner) -> None:
        period = min(self._settings.sample_interval, _LONGEST_PERIOD)
        while tasks.is_running:
            self._wake.wait(period - (time.monotonic() - _SNAPSHOT_OFFSET * period) % period)
            self._wake.clear()
            try:
                self._measure()
            except Exception:
                log.exception("updating the metrics failed")

    def _measure(self) -> None:
        now = time.monotonic()
        state, names, inventory = self._view.state(), self._names.read(), self._source.inventory
        self._numa_stats.refresh()
        allocations = self._view.allocations(
            state, names, None if self._numa_stats.error else self._numa_stats.live.keys()
        )
        gpus = [self._gpu(gpu, state, allocations, names, now) for gpu in state.machine.gpus]
        sources = {
            "gpus": inventory.complete,
            "cgroups": not self._numa_stats.error,
            "logs": bool(names.pods) or not self._numa_stats.live,
            **({"api_server": not self._api.error} if self._api else {}),
            **self._view.sources(),
        }
        self._snapshot: Snapshot = Snapshot(
            gpus,
            self._numa(state),
            self._pods(state, gpus, allocations, names),
            sorted(inventory.unreadable.keys() - {gpu.index for gpu in state.machine.gpus}),
            sources,
            list(self._view.warnings()),
            inventory.driver,
            len(state.all_waiting) if self._view.has_node_state else None,
            state.machine.missing.count if state.machine.missing else None,
        )
        with self._done:
            self._state, self._measured = state, now
            self._done.notify_all()
        for subscriber in self.subscribers:
            subscriber(self._snapshot)

    def _gpu(
        self, gpu: Gpu, state: NodeState, allocations: GpuAllocations, names: Names, now: float
    ) -> GpuSnapshot:
        latest = self._usage.latest.get(gpu.uuid)
        use = latest if latest and self._usage.is_current(latest) else None
        containers, allocated = join(gpu, allocations, use, names), allocations.on_gpu.get(gpu.uuid, {})
        if gpu.uuid not in self._counters:
            self._counters[gpu.uuid] = UsageCounters(self._usage.fresh_for)
        self._counters[gpu.uuid].charge(containers, use, names, now)
        reliable = use if use and _is_reliable(use.reading) else None
        for container in containers:
            if allocation := allocated.get(container.ref):
                is_measured = _is_watched(container, allocation, reliable)
                container.limits = self._limits(container, allocation, use, is_measured)
                if is_measured:
                    container.overrun = (
                        container.is_over and (gpu.uuid, container.ref) in self._view.overruns()
                    )
        shown = replace(gpu, pool=state.pool(gpu))
        found = GpuSnapshot(shown, containers, *self._assigned(gpu, state, allocations))
        found.xids = {xid.code: count for xid, count in self._source.xids.items() if xid.uuid == gpu.uuid}
        if (device := self._source.inventory.devices.get(gpu.index)) and device.uuid == gpu.uuid:
            found.bus_id, found.mig = device.bus_id, device.mig
        if latest:
            found.taken, found.samples = latest.reading.taken, latest.samples
        if use:
            found.values, found.failures = use.reading.values, use.reading.failures
            found.processes_reliable, found.unresolved = use.reading.processes_reliable, use.unresolved
        return found

    def _assigned(
        self, gpu: Gpu, state: NodeState, allocations: GpuAllocations
    ) -> tuple[int | None, float | None]:
        sized = gpu.memory is not None or gpu.allocatable > 0
        if self._view.has_node_state:
            load = state.allocated(gpu.uuid)
            return load.memory if sized else None, load.percent / WHOLE_PERCENT
        allocated = allocations.on_gpu.get(gpu.uuid, {}).values()
        share = min(1, sum(allocation.share for allocation in allocated))
        if not share and (gpu.uuid in allocations.unknown_gpus or allocations.unmapped):
            return None, None
        return gpu.allocatable * any(allocation.whole for allocation in allocated) if sized else None, share

    def _limits(
        self, container: ContainerUsage, allocation: GpuAllocation, use: GpuUse | None, is_measured: bool
    ) -> InForce:
        if allocation.whole:
            return InForce(Limit.DEVICE, Limit.DEVICE)
        if allocation.gpu_slice is None or use is None:
            return UNLIMITED
        all_mps = bool(container.processes) and all(process.mps for process in container.processes)
        return self._view.in_force(ShareSample(allocation.gpu_slice, use.reading.caps, all_mps, is_measured))

    def _numa(self, state: NodeState) -> list[NumaSnapshot]:
        nodes = []
        for node in state.machine.numa:
            nodes.append(found := NumaSnapshot(node.id, node.total, node.hugepages, node.has_host_memory))
            if self._view.has_node_state:
                found.reserved, found.allocatable = node.reserved, node.allocatable
                found.assigned, found.free = state.numa_assigned[node.id], state.numa_free[node.id]
        return nodes

    def _pods(
        self, state: NodeState, gpus: list[GpuSnapshot], allocations: GpuAllocations, names: Names
    ) -> list[PodUsage]:
        """Returns the pods that have an allocation or use a GPU."""
        refs = (*(container.ref for gpu in gpus for container in gpu.containers), *allocations.unmapped)
        pods = dict.fromkeys(
            [*state.of(SLICES), *state.of(QRM), *(PodUid(ref.pod_uid) for ref in refs if ref.pod_uid)]
        )
        used, keys = self._numa_stats.used(pods), self._settings.pod_labels
        inputs = state, names, pods, used, self._api and keys and list(map(self._api.get, pods))
        if inputs == self._pods_from:
            return self._snapshot.pods
        self._pods_from = inputs
        shown = {node.id for node in state.machine.numa if node.has_host_memory}
        usages, sets = [], Sets(state)
        for pod in pods:
            ref, entries = ContainerRef.of(pod, "", names), entries_of(state, pod)
            for entry in () if ref.pod else entries.values():
                ref = ref._replace(namespace=entry.namespace, pod=entry.pod_name)
            seen = self._api.get(pod) if self._api and keys else None
            usages.append(
                PodUsage(
                    ref,
                    dict(state.numa_pins.get(pod, {})),
                    {node: size for node, size in used.get(pod, {}).items() if size or node in shown},
                    {keys[key]: seen.labels[key] for key in keys if key in seen.labels} if seen else None,
                    [
                        QrmContainer(name, e.level, as_ranges(sets.of(pod, e)), e.quantity)
                        for name, e in entries.items()
                    ],
                )
            )
        return usages
