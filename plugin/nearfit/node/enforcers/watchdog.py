"""The watchdog: it reports a container that stays over its GPU memory, and can have its pod evicted."""

import logging
import time
from collections.abc import Collection, Iterable, Mapping, Set
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter

from nearfit.config.limits import LimitSettings
from nearfit.exporter.allocations import ContainerRef
from nearfit.exporter.snapshot import ContainerUsage, Snapshot
from nearfit.kube.client import Forbidden
from nearfit.kube.events import Event
from nearfit.kube.evictor import PodEvictor
from nearfit.kube.node_events import NodeEvents
from nearfit.kube.objects import ObjectRef
from nearfit.kube.pods import NodePods
from nearfit.model.errors import NearfitError, quote
from nearfit.model.limits import UNLIMITED, InForce, Limit, OverrunDetector, ShareSample
from nearfit.model.units import MIB, GpuUuid, PodUid
from nearfit.node.manager.protocols import Enforcer
from nearfit.runtime.tasks import TaskRunner

log = logging.getLogger(__name__)

_REPORTED, _EVICTED = InForce(Limit.WATCHDOG), InForce(Limit.EVICTION)


class _Overrun(NamedTuple):
    message: str
    seen_at: float


class Watchdog(Enforcer):
    def __init__(
        self,
        settings: LimitSettings,
        fresh_for: float,
        api: NodePods | None,
        events: NodeEvents | None,
        registry: CollectorRegistry | None = None,
    ) -> None:
        """A reading that is older than `fresh_for` seconds is no ground for action."""
        self.overruns: Set[tuple[GpuUuid, ContainerRef]] = frozenset()
        """Any thread may read them."""
        self._fresh_for, self._api, self._events = fresh_for, api, events
        self.evictor = PodEvictor(api, self) if api and settings.evict_overruns else None
        self._detector = OverrunDetector[tuple[GpuUuid, ContainerRef]](settings.overrun_grace, fresh_for)
        self._by_pod: Mapping[PodUid, _Overrun] = {}
        self._recorded: set[PodUid] = set()
        self._refusal = ""
        self._evictions = Counter(
            "nearfit_overrun_evictions", "Pods evicted for an overrun.", registry=registry
        )

    def start(self, tasks: TaskRunner) -> None:
        if self.evictor:
            self.evictor.start(tasks)

    def observe(self, snapshot: Snapshot) -> None:
        """Takes each snapshot of the exporter's, so that it acts on the figures that the metrics show."""
        over = {
            (found.gpu.uuid, container.ref): _Overrun(_describe(container, found.gpu.index), found.taken or 0)
            for found in snapshot.gpus
            if time.monotonic() - (found.taken or 0) <= self._fresh_for
            for container in found.containers
            if container.overrun is not None and container.is_over
        }
        self.overruns = self._detector.overruns({key: found.seen_at for key, found in over.items()})
        before = self._by_pod
        self._by_pod = {PodUid(key[1].pod_uid): found for key, found in over.items() if key in self.overruns}
        self._recorded &= self._by_pod.keys()
        for uid, (message, _) in self._by_pod.items():
            if uid not in before:
                log.warning("pod %s: %s", uid, message, extra={"event": "GpuMemoryOverrun", "pod_uid": uid})
            if uid not in self._recorded and self._api and self._events and (pod := self._api.get(uid)):
                text = f"{message} Evicting the pod." if self._would_evict(uid) else message
                self._events.on_object(pod.reference, Event("GpuMemoryOverrun", text))
                self._recorded.add(uid)

    def in_force(self, sample: ShareSample) -> InForce:
        if not sample.is_measured:
            return UNLIMITED
        evicts = (
            self._would_evict(sample.share.pod) and not self._refusal and not (self._api and self._api.error)
        )
        return _EVICTED if evicts else _REPORTED

    def warnings(self) -> Iterable[str]:
        return [self._refusal]

    def victims(self, now: float) -> Collection[PodUid]:
        return self._by_pod.keys()

    def confirm(self, uid: PodUid) -> bool:
        overrun = self._by_pod.get(uid)
        return overrun is not None and time.monotonic() - overrun.seen_at <= self._fresh_for

    def on_evicted(self, uid: PodUid, pod: ObjectRef) -> None:
        log.warning("evicted pod %s", pod, extra={"event": "Evicted", "pod_uid": uid})
        self._evictions.inc()
        self._refusal = ""

    def on_failure(self, uid: PodUid, error: NearfitError) -> None:
        log.warning("could not evict pod %s: %s", uid, error)
        if isinstance(error, Forbidden):
            self._refusal = "The API server forbade an eviction. Allow nearfit to create pods/eviction."

    def _would_evict(self, uid: PodUid) -> bool:
        return bool(self.evictor and self._api and self._api.evictable(uid))


def _describe(container: ContainerUsage, gpu_index: int) -> str:
    return (
        f"Container {quote(container.ref.container)} uses {(container.memory_used or 0) // MIB} MiB "
        f"of GPU {gpu_index}, and is allocated {(container.memory_limit or 0) // MIB}. "
        "Raise its nearfit.io/gpu-memory-gib, or have it keep to NEARFIT_GPU_MEMORY_BYTES."
    )
