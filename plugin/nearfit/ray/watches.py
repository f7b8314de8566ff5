"""The ledger, kept level with the API server."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from nearfit.kube.client import NODES, ApiServer, Reflector
from nearfit.ray.holdings import GpuNode, RayPod, read_node, read_pod
from nearfit.ray.ledger import UsageTracker
from nearfit.ray.objects import CLUSTER, CLUSTER_LABEL, JOB, KINDS, ORIGIN_KIND, RayObject, read_object
from nearfit.scheduler.api_objects import PODS, UNFINISHED

log = logging.getLogger(__name__)

# Counting looks at everything, so changes that come closer together than this share one count.
_PRECISION = 1.0
# One kind that stays unreadable must not hold up the others.
_LONGEST_AWAITED = 30
_POD_LABELS = {"Pod": CLUSTER_LABEL, "Submitter": f"{ORIGIN_KIND}={JOB},!{CLUSTER_LABEL}"}


class Watches:
    def __init__(self, server: ApiServer, clock: Callable[[], float]) -> None:
        self._store, self._clock, self._lock = UsageTracker(clock()), clock, threading.Lock()
        self._said, self._blind_at, self.has_counted = "", clock(), False
        self.followers: dict[str, Reflector[Any]] = {
            "Node": Reflector(server, NODES, "", read_node, self._list_nodes, self._node)
        }
        for kind, labels in _POD_LABELS.items():
            on_list = partial(self._list_pods, in_cluster=kind == "Pod")
            self.followers[kind] = Reflector(server, PODS, UNFINISHED, read_pod, on_list, self._pod, labels)
        for kind in KINDS:
            path, read = f"/apis/ray.io/v1/{kind.lower()}s", partial(read_object, kind)
            on_list = partial(self._list_objects, kind)
            self.followers[kind] = Reflector(server, path, "", read, on_list, self._object, optional=True)

    def start(self) -> None:
        for follower in self.followers.values():
            follower.start()

    def _sees_enough(self, now: float) -> bool:
        """Or a pod's time would be charged before its owner or its node is known."""
        if not self.followers["Pod"].is_current:
            self._blind_at = now
            return False
        awaited = (f for f in self.followers.values() if not f.is_current and not f.is_forbidden)
        return not any(awaited) or now - self._blind_at > _LONGEST_AWAITED

    def faults(self) -> list[str]:
        """With none, it has read the cluster once. From then on, it has something to serve."""
        unread = {kind: f for kind, f in self.followers.items() if not f.listed}
        return [
            f"it has not read the {kind}s: {f.error or 'it has just started'}" for kind, f in unread.items()
        ]

    def tell(self) -> None:
        """Logs what has changed in its sight of the cluster."""
        absent = [kind for kind, follower in self.followers.items() if follower.absent]
        error = next((follower.error for follower in self.followers.values() if follower.error), "")
        if error:
            said = f"cannot follow the API server, and serves the last state: {error}"
        elif absent:
            said = f"is waiting for the CRDs of {', '.join(absent)}. Install KubeRay; no restart is needed."
        else:
            said = "" if self.faults() else "has read the cluster"
        if said and said != self._said:
            log.log(logging.WARNING if error or absent else logging.INFO, "nearfit %s", said)
        self._said = said

    @contextlib.contextmanager
    def counted(self, within: float = 0) -> Iterator[UsageTracker]:
        """Nothing is charged while pods cannot be seen. Those that have lasted are charged afterwards."""
        with self._lock:
            is_due = (now := self._clock()) - self._store.counted_to >= within
            if self._sees_enough(now) and is_due:
                self._store.count(now)
                self.has_counted = True
            yield self._store

    def _list_objects(self, kind: str, listed: list[RayObject]) -> None:
        names, is_news = {found.name for found in listed}, self.followers[kind].listed
        with self.counted(_PRECISION) as tracker:
            for name in [name for name in tracker.records if name.kind == kind and name not in names]:
                del tracker.records[name]
            for found in listed:
                tracker.set_object(found, self._clock(), is_news=is_news)

    def _object(self, found: RayObject, deleted: bool) -> None:
        with self.counted(_PRECISION) as tracker:
            tracker.set_object(found, self._clock(), is_news=True)
            if deleted:
                del tracker.records[found.name]

    def _list_pods(self, listed: list[RayPod], *, in_cluster: bool) -> None:
        uids = {pod.uid for pod in listed}
        with self.counted(_PRECISION) as tracker:
            for pod in [seen.pod for seen in tracker.pods.values() if seen.pod.uid not in uids]:
                if in_cluster == (pod.parent is None or pod.parent.name.kind == CLUSTER):
                    del tracker.pods[pod.uid]
            for pod in listed:
                tracker.set_pod(pod)

    def _pod(self, pod: RayPod, deleted: bool) -> None:
        with self.counted(_PRECISION) as tracker:
            tracker.set_pod(pod)
            if deleted:
                del tracker.pods[pod.uid]

    def _list_nodes(self, listed: list[GpuNode]) -> None:
        with self.counted(_PRECISION) as tracker:
            tracker.nodes = {node.name: node for node in listed}

    def _node(self, node: GpuNode, deleted: bool) -> None:
        # Most changes are a kubelet's heartbeat.
        if deleted or self._store.nodes.get(node.name) != node:
            with self.counted(_PRECISION) as tracker:
                tracker.nodes[node.name] = node
                if deleted:
                    del tracker.nodes[node.name]
