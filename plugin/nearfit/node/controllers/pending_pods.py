"""Evicting a pod that has waited too long for its allocation, so that its controller can try another node."""

import logging
from collections.abc import Collection, Iterable

from prometheus_client import CollectorRegistry, Counter

from nearfit.kube.events import Event
from nearfit.kube.evictor import PodEvictor
from nearfit.kube.node_events import NodeEvents
from nearfit.kube.objects import ObjectRef
from nearfit.kube.pods import NodePods
from nearfit.model.errors import NearfitError
from nearfit.model.units import PodUid
from nearfit.node.manager.manager import ResourceManager
from nearfit.node.manager.protocols import Observer

log = logging.getLogger(__name__)


class PendingPodEvictor(Observer):
    def __init__(
        self,
        timeout: float,
        manager: ResourceManager,
        api: NodePods,
        events: NodeEvents,
        registry: CollectorRegistry | None = None,
    ) -> None:
        self.evictor = PodEvictor(api, self)
        self._timeout, self._manager, self._api, self._events = timeout, manager, api, events
        self._due: dict[PodUid, float] = {}
        self._reason = self._failure = ""
        self._evictions = Counter(
            "nearfit_placement_evictions", "Pods evicted after --placement-timeout.", registry=registry
        )

    def warnings(self) -> Iterable[str]:
        return [self._failure]

    def victims(self, now: float) -> Collection[PodUid]:
        # Time without the API server does not count, because a pod may have waited for nothing else.
        waiting = self._manager.state.waiting if self._api.is_current else {}
        self._due = {uid: self._due.get(uid, now + self._timeout) for uid in waiting}
        if not waiting:
            self._failure = ""
        return [uid for uid, due in self._due.items() if now >= due]

    def confirm(self, uid: PodUid) -> bool:
        """It decides on the manager's thread, so that the pod cannot be placed and evicted at once."""
        self._reason = self._manager.submit(lambda: self._manager.begin_eviction(uid)).result()
        return bool(self._reason)

    def on_evicted(self, uid: PodUid, pod: ObjectRef) -> None:
        self._failure = ""
        self._evictions.inc()
        text = f"Evicted after {self._timeout:g} s without an allocation: {self._reason}"
        log.warning("pod %s: %s", pod, text, extra={"event": "PlacementTimeout", "pod_uid": uid})
        self._events.on_object(pod, Event("PlacementTimeout", text))

    def on_failure(self, uid: PodUid, error: NearfitError) -> None:
        self._manager.submit(lambda: self._manager.cancel_eviction(uid)).result()
        self._failure = f"A pod is past --placement-timeout, and cannot be evicted: {error}."
