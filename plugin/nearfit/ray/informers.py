"""The ledger, kept level with the API server."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from typing import Any

from nearfit.kube.client import NODES, ApiServer
from nearfit.kube.informer import Informer
from nearfit.ray.objects import CLUSTER_LABEL, JOB, KINDS, ORIGIN_KIND, RayObject, read_object
from nearfit.ray.resources import GpuNode, RayPod, read_node, read_pod
from nearfit.ray.tracker import UsageTracker
from nearfit.runtime.tasks import TaskRunner
from nearfit.scheduler.api_objects import PODS, UNFINISHED

log = logging.getLogger(__name__)

# Counting looks at everything, so changes that come closer together than this share one count.
_PRECISION = 1.0
# One kind that stays unreadable must not hold up the others.
_LONGEST_AWAITED = 30
_POD_LABELS = {"Pod": CLUSTER_LABEL, "Submitter": f"{ORIGIN_KIND}={JOB},!{CLUSTER_LABEL}"}


class RayInformers:
    def __init__(self, server: ApiServer, clock: Callable[[], float]) -> None:
        self._tracker, self._clock, self._lock = UsageTracker(clock()), clock, threading.Lock()
        self._logged, self._pods_stale_at, self.has_counted = "", clock(), False
        by_name, by_uid = attrgetter("name"), attrgetter("uid")
        self.by_kind: dict[str, Informer[Any, Any]] = {
            "Node": Informer(server, NODES, read_node, by_name, on_change=self._node)
        }
        for kind, labels in _POD_LABELS.items():
            self.by_kind[kind] = Informer(
                server,
                PODS,
                read_pod,
                by_uid,
                field_selector=UNFINISHED,
                label_selector=labels,
                on_change=self._pod,
                run_update=self._update,
            )
        for kind in KINDS:
            path, read = f"/apis/ray.io/v1/{kind.lower()}s", partial(read_object, kind)
            self.by_kind[kind] = Informer(
                server, path, read, by_name, optional=True, on_change=self._object, run_update=self._update
            )

    def start(self, tasks: TaskRunner) -> None:
        for informer in self.by_kind.values():
            informer.start(tasks)

    def _can_count(self, now: float) -> bool:
        """Or a pod's time would be charged before its owner or its node is known."""
        if not self.by_kind["Pod"].is_current:
            self._pods_stale_at = now
            return False
        awaited = (f for f in self.by_kind.values() if not f.is_current and not f.is_forbidden)
        return not any(awaited) or now - self._pods_stale_at > _LONGEST_AWAITED

    def not_ready(self) -> list[str]:
        """With none, it has read the cluster once. From then on, it has something to serve."""
        unread = {kind: f for kind, f in self.by_kind.items() if not f.has_synced}
        return [
            f"it has not read the {kind}s: {f.error or 'it has just started'}" for kind, f in unread.items()
        ]

    def log_changes(self) -> None:
        """Logs what has changed in its sight of the cluster."""
        absent = [kind for kind, informer in self.by_kind.items() if informer.is_absent]
        error = next((informer.error for informer in self.by_kind.values() if informer.error), "")
        if error:
            message = f"cannot follow the API server, and serves the last state: {error}"
        elif absent:
            message = (
                f"is waiting for the CRDs of {', '.join(absent)}. Install KubeRay; no restart is needed."
            )
        else:
            message = "" if self.not_ready() else "has read the cluster"
        if message and message != self._logged:
            log.log(logging.WARNING if error or absent else logging.INFO, "nearfit %s", message)
        self._logged = message

    @contextlib.contextmanager
    def counted(self, within: float = 0) -> Iterator[UsageTracker]:
        """Nothing is charged while pods cannot be seen. Those that have lasted are charged afterwards."""
        with self._lock:
            is_due = (now := self._clock()) - self._tracker.counted_to >= within
            if self._can_count(now) and is_due:
                self._tracker.count(now)
                self.has_counted = True
            yield self._tracker

    def _update(self, update: Callable[[], None]) -> None:
        with self.counted(_PRECISION):
            update()

    def _object(self, found: RayObject, deleted: bool) -> None:
        self._tracker.set_object(found, self._clock(), after_sync=self.by_kind[found.name.kind].has_synced)
        if deleted:
            del self._tracker.records[found.name]

    def _pod(self, pod: RayPod, deleted: bool) -> None:
        self._tracker.set_pod(pod)
        if deleted:
            del self._tracker.pods[pod.uid]

    def _node(self, node: GpuNode, deleted: bool) -> None:
        # Most changes are a kubelet's heartbeat.
        if deleted or self._tracker.nodes.get(node.name) != node:
            with self.counted(_PRECISION) as tracker:
                tracker.nodes[node.name] = node
                if deleted:
                    del tracker.nodes[node.name]
