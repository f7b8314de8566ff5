"""Joins the books, the samples and the names into a frame, once for each sample interval."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Protocol

from nearfit.config.exporter import ExporterSettings
from nearfit.exporter.accounts import UsageCounters
from nearfit.exporter.bookings import Booking, Bookings, ContainerRef
from nearfit.exporter.pages import NumaStats
from nearfit.exporter.snapshot import GpuSnapshot, NumaSnapshot, PodUsage, QrmRow, Row, Snapshot, join
from nearfit.exporter.usage import GpuUse, Usage
from nearfit.host.gpus import IMPOSSIBLE, GpuSource
from nearfit.host.pod_logs import ContainerNameCache
from nearfit.kube.pods import NodePods
from nearfit.model.allocation import QRM, SLICES
from nearfit.model.limits import InForce, Limit, ShareSample
from nearfit.model.machine import Gpu
from nearfit.model.pod_names import Names
from nearfit.model.state import NodeState
from nearfit.model.units import WHOLE_PERCENT, GpuUuid, PodUid, as_ranges
from nearfit.placement.qrm.sets import Sets, entries_of
from nearfit.runtime.tasks import TaskRunner

log = logging.getLogger(__name__)

_LONGEST_PERIOD = 1.0
# Samples are taken on the beat. A frame made a little after it has them all.
_AFTER_THE_BEAT = 0.3
_STUCK_SECONDS = 120
_LONGEST_WAIT = 0.5


class View(Protocol):
    """Where grants come from: the node's own ledger, or other plugins."""

    @property
    def has_node_state(self) -> bool: ...
    def state(self) -> NodeState: ...
    def bookings(self, state: NodeState, names: Names, live: Set[PodUid] | None) -> Bookings: ...
    def in_force(self, sample: ShareSample) -> InForce: ...
    def overruns(self) -> Set[tuple[GpuUuid, ContainerRef]]: ...
    def sources(self) -> Mapping[str, bool]: ...
    def warnings(self) -> Iterable[str]: ...


def _is_watched(row: Row, booking: Booking, use: GpuUse | None) -> bool:
    """Only a slice, and only on a sample that can be believed."""
    if booking.holding is None or use is None or row.memory_used is None:
        return False
    believable = use.reading.processes_reliable and use.reading.failures.get("process_memory") != IMPOSSIBLE
    return believable and (bool(row.processes) or not use.blind)


class Collector:
    def __init__(
        self, settings: ExporterSettings, source: GpuSource, usage: Usage, view: View, api: NodePods | None
    ) -> None:
        self._settings, self._source, self._usage, self._view, self._api = settings, source, usage, view, api
        self._names = ContainerNameCache(settings.log_root)
        self._pages = NumaStats(settings.cgroup_root, settings.sample_interval)
        self._accounts: dict[GpuUuid, UsageCounters] = {}
        self.subscribers: list[Callable[[Snapshot], None]] = []
        """Each gets every new snapshot, on the collector's thread."""
        self._pods_from: tuple[object, ...] = ()
        self._wake, self._done = threading.Event(), threading.Condition()
        self._measure()

    def start(self, tasks: TaskRunner) -> None:
        tasks.on_stop(self._wake.set)
        tasks.start("collector", lambda: self._run(tasks))

    def frame(self) -> Snapshot:
        """The latest. If the books have changed since, it waits a moment for one that shows that."""
        if self._view.has_node_state and self._view.state() is not self._state:
            asked = time.monotonic()
            self._wake.set()
            with self._done:
                self._done.wait_for(lambda: self._measured >= asked, _LONGEST_WAIT)
        return self._frame

    def not_alive(self) -> list[str]:
        silent = time.monotonic() - self._measured
        return [f"the metrics have not been updated for {silent:.0f} s"] if silent > _STUCK_SECONDS else []

    def _run(self, tasks: TaskRunner) -> None:
        period = min(self._settings.sample_interval, _LONGEST_PERIOD)
        while tasks.is_running:
            self._wake.wait(period - (time.monotonic() - _AFTER_THE_BEAT * period) % period)
            self._wake.clear()
            try:
                self._measure()
            except Exception:
                log.exception("updating the metrics failed")

    def _measure(self) -> None:
        now = time.monotonic()
        state, names, inventory = self._view.state(), self._names.read(), self._source.inventory
        self._pages.look()
        bookings = self._view.bookings(state, names, None if self._pages.error else self._pages.live.keys())
        gpus = [self._gpu(gpu, state, bookings, names, now) for gpu in state.machine.gpus]
        sources = {
            "gpus": inventory.complete,
            "cgroups": not self._pages.error,
            "logs": bool(names.pods) or not self._pages.live,
            **({"api_server": not self._api.error} if self._api else {}),
            **self._view.sources(),
        }
        self._frame: Snapshot = Snapshot(
            gpus,
            self._numa(state),
            self._pods(state, gpus, bookings, names),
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
            subscriber(self._frame)

    def _gpu(self, gpu: Gpu, state: NodeState, bookings: Bookings, names: Names, now: float) -> GpuSnapshot:
        latest = self._usage.latest.get(gpu.uuid)
        use = latest if latest and self._usage.is_current(latest) else None
        rows, booked = join(gpu, bookings, use, names), bookings.on_gpu.get(gpu.uuid, {})
        if gpu.uuid not in self._accounts:
            self._accounts[gpu.uuid] = UsageCounters(self._usage.fresh_for)
        self._accounts[gpu.uuid].charge(rows, use, names, now)
        for row in rows:
            if booking := booked.get(row.who):
                is_measured = _is_watched(row, booking, use)
                row.limits = self._limits(row, booking, use, is_measured)
                if is_measured:
                    row.overrun = row.is_over and (gpu.uuid, row.who) in self._view.overruns()
        frame = GpuSnapshot(gpu, rows, *self._assigned(gpu, state, bookings))
        frame.xids = {xid.code: count for xid, count in self._source.xids.items() if xid.uuid == gpu.uuid}
        if (device := self._source.inventory.devices.get(gpu.index)) and device.uuid == gpu.uuid:
            frame.bus_id, frame.mig = device.bus_id, device.mig
        if latest:
            frame.taken, frame.samples = latest.reading.taken, latest.samples
        if use:
            frame.values, frame.failures = use.reading.values, use.reading.failures
            frame.processes_reliable, frame.unresolved = use.reading.processes_reliable, use.unresolved
        return frame

    def _assigned(self, gpu: Gpu, state: NodeState, bookings: Bookings) -> tuple[int | None, float | None]:
        sized = gpu.memory is not None or gpu.allocatable > 0
        if self._view.has_node_state:
            load = state.allocated(gpu.uuid)
            return load.memory if sized else None, load.percent / WHOLE_PERCENT
        booked = bookings.on_gpu.get(gpu.uuid, {}).values()
        share = min(1, sum(booking.share for booking in booked))
        if not share and (gpu.uuid in bookings.unknown_gpus or bookings.opaque):
            return None, None
        return gpu.allocatable * any(booking.whole for booking in booked) if sized else None, share

    def _limits(self, row: Row, booking: Booking, use: GpuUse | None, is_measured: bool) -> InForce:
        if booking.whole:
            return InForce(Limit.DEVICE, Limit.DEVICE)
        if booking.holding is None or use is None:
            return InForce()
        all_mps = bool(row.processes) and all(process.mps for process in row.processes)
        return self._view.in_force(ShareSample(booking.holding, use.reading.caps, all_mps, is_measured))

    def _numa(self, state: NodeState) -> list[NumaSnapshot]:
        frames = []
        for node in state.machine.numa:
            frames.append(frame := NumaSnapshot(node.id, node.total, node.hugepages, node.has_host_memory))
            if self._view.has_node_state:
                frame.reserved, frame.allocatable = node.reserved, node.allocatable
                frame.assigned, frame.free = state.numa_assigned[node.id], state.numa_free[node.id]
        return frames

    def _pods(
        self, state: NodeState, gpus: list[GpuSnapshot], bookings: Bookings, names: Names
    ) -> list[PodUsage]:
        """Those that hold or use something of ours."""
        containers = (*(row.who for frame in gpus for row in frame.rows), *bookings.opaque)
        pods = dict.fromkeys(
            [*state.of(SLICES), *state.of(QRM), *(PodUid(who.pod_uid) for who in containers if who.pod_uid)]
        )
        used, keys = self._pages.used(pods), self._settings.pod_labels
        inputs = state, names, pods, used, self._api and keys and list(map(self._api.get, pods))
        if inputs == self._pods_from:
            return self._frame.pods
        self._pods_from = inputs
        shown = {node.id for node in state.machine.numa if node.has_host_memory}
        frames, sets = [], Sets(state)
        for pod in pods:
            who, entries = ContainerRef.of(pod, "", names), entries_of(state, pod)
            for entry in () if who.pod else entries.values():
                who = who._replace(namespace=entry.namespace, pod=entry.pod_name)
            seen = self._api.get(pod) if self._api and keys else None
            frames.append(
                PodUsage(
                    who,
                    dict(state.numa_pins.get(pod, {})),
                    {node: size for node, size in used.get(pod, {}).items() if size or node in shown},
                    {keys[key]: seen.labels[key] for key in keys if key in seen.labels} if seen else None,
                    [
                        QrmRow(name, e.level, as_ranges(sets.of(pod, e)), e.quantity)
                        for name, e in entries.items()
                    ],
                )
            )
        return frames
