"""Watches Ray's objects, their pods and the nodes, and applies each change to the usage tracker."""

import logging
import threading
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

from nearfit.kube.client import NODES, ApiServer
from nearfit.kube.informer import Informer
from nearfit.ray.objects import CLUSTER_LABEL, JOB, KINDS, ORIGIN_KIND, RayObject, read_object
from nearfit.ray.resources import GpuNode, RayPod, read_node, read_pod
from nearfit.ray.tracker import UsageSnapshot, UsageTracker
from nearfit.runtime.tasks import TaskRunner
from nearfit.scheduler.api_objects import PODS, UNFINISHED

log = logging.getLogger(__name__)

# A count visits every object, so changes within this many seconds share one.
_PRECISION = 1.0
# After this many seconds, a kind that cannot be read stops holding up the count.
_LONGEST_AWAITED = 30
_POD_SELECTORS = {"Pod": CLUSTER_LABEL, "Submitter": f"{ORIGIN_KIND}={JOB},!{CLUSTER_LABEL}"}


class RayInformers:
    """One lock guards the tracker and the informers' stores."""

    def __init__(self, server: ApiServer, clock: Callable[[], float]) -> None:
        self._tracker, self._clock, self._lock = UsageTracker(clock()), clock, threading.Lock()
        self._logged, self._pods_stale_at, self._has_counted = "", clock(), False
        self._is_update_counted = False
        by_name, by_uid = attrgetter("name"), attrgetter("uid")
        informer = partial(Informer, server, run_update=self._apply)
        self.by_kind: dict[str, Informer[Any, Any]] = {
            "Node": informer(NODES, read_node, by_name, on_change=self._on_node)
        }
        for kind, selector in _POD_SELECTORS.items():
            self.by_kind[kind] = informer(
                PODS,
                read_pod,
                by_uid,
                field_selector=UNFINISHED,
                label_selector=selector,
                on_change=self._on_pod,
            )
        for kind in KINDS:
            path, read = f"/apis/ray.io/v1/{kind.lower()}s", partial(read_object, kind)
            self.by_kind[kind] = informer(path, read, by_name, optional=True, on_change=self._on_object)

    def start(self, tasks: TaskRunner) -> None:
        for informer in self.by_kind.values():
            informer.start(tasks)

    def snapshot(self) -> UsageSnapshot | None:
        """Returns None until the first count. A counter that read 0 before then would seem to be reset."""
        with self._lock:
            self._count_if_possible(self._clock())
            return self._tracker.snapshot() if self._has_counted else None

    def not_ready(self) -> list[str]:
        """The exporter is ready once it has listed every kind. From then on, it has series to serve."""
        return [
            f"nearfit has not listed the {kind}s yet: {informer.error or 'it has just started'}"
            for kind, informer in self.by_kind.items()
            if not informer.has_synced
        ]

    def log_changes(self) -> None:
        """Logs the state of the watches, if it differs from the last call's."""
        absent = [kind for kind, informer in self.by_kind.items() if informer.is_absent]
        error = next((informer.error for informer in self.by_kind.values() if informer.error), "")
        if error:
            message = f"cannot watch the API server, and serves the last state: {error}"
        elif absent:
            message = (
                f"is waiting for the CRDs of {', '.join(absent)}. Install KubeRay; no restart is needed."
            )
        else:
            message = "" if self.not_ready() else "has read the cluster"
        if message and message != self._logged:
            log.log(logging.WARNING if error or absent else logging.INFO, "nearfit %s", message)
        self._logged = message

    def _apply(self, update: Callable[[], None]) -> None:
        with self._lock:
            if not self.by_kind["Pod"].is_current:
                self._pods_stale_at = self._clock()
            self._is_update_counted = False
            update()
            # The first count cannot wait for a scrape, because the API server may be gone by then.
            if not self._has_counted and not self.not_ready():
                self._tracker.count(self._clock() - self.by_kind["Pod"].age)
                self._has_counted = True

    def _count_before_change(self) -> None:
        """Charges the time up to now by the old state. The changes of one list share a count."""
        if not self._is_update_counted:
            self._is_update_counted = True
            self._count_if_possible(self._clock(), _PRECISION)

    def _count_if_possible(self, now: float, unless_within: float = 0) -> None:
        """Nothing is charged while the pods' watch is broken. Pods that outlast that are charged afterwards.

        The count also waits for the other kinds, or it would charge a pod before its owner or node is known.
        """
        if not self.by_kind["Pod"].is_current:
            self._pods_stale_at = now
            return
        is_waiting = any(not each.is_current and not each.is_forbidden for each in self.by_kind.values())
        if is_waiting and now - self._pods_stale_at <= _LONGEST_AWAITED:
            return
        if now - self._tracker.counted_to >= unless_within:
            self._tracker.count(now)
            self._has_counted = True

    def _on_object(self, found: RayObject, deleted: bool) -> None:
        self._count_before_change()
        self._tracker.set_object(found, self._clock(), after_sync=self.by_kind[found.name.kind].has_synced)
        if deleted:
            del self._tracker.records[found.name]

    def _on_pod(self, pod: RayPod, deleted: bool) -> None:
        self._count_before_change()
        if not deleted:
            self._tracker.set_pod(pod)
        # A change of labels moves a pod between the two informers, whose events come in either order.
        elif not any(pod.uid in self.by_kind[kind].items for kind in _POD_SELECTORS):
            self._tracker.pods.pop(pod.uid, None)

    def _on_node(self, node: GpuNode, deleted: bool) -> None:
        """The tracker has its own map, because a count needs the value that the store has just replaced."""
        if deleted:
            self._count_before_change()
            self._tracker.nodes.pop(node.name, None)
        # Most updates are a kubelet's heartbeat, which changes nothing here.
        elif self._tracker.nodes.get(node.name) != node:
            self._count_before_change()
            self._tracker.nodes[node.name] = node
