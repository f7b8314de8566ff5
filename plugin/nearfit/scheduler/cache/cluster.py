"""The cache: each node's published state, the pods that it has yet to place, and our reservations."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from nearfit.model import names
from nearfit.model.allocation import SLICES, WHOLE_GPUS, Allocation
from nearfit.model.state import NodeState
from nearfit.model.units import PodUid
from nearfit.placement.fit import Refusal
from nearfit.scheduler.cache.gangs import Gangs
from nearfit.scheduler.framework.node_info import Node, NodeInfo
from nearfit.scheduler.framework.node_table import NodeTable
from nearfit.scheduler.framework.plugins.resources import lacking_resource
from nearfit.scheduler.framework.pods import Pod
from nearfit.scheduler.framework.request_histogram import RequestHistogram

RESERVED_SECONDS, BOUND_SECONDS = 30, 300
# This is longer than the 5 minutes between kube-scheduler's attempts, each of which renews the nomination.
NOMINATED_SECONDS = 400
# A node publishes a change within about a second.
DEPARTED_SECONDS = 2


class Reservation(NamedTuple):
    pod: Pod
    """The pod as it will be bound, with its node and its plan."""
    allocation: Allocation | None
    expires: float
    without_eviction: bool = False
    """Is True for a nomination that waits for pods to end by themselves."""


class Cache:
    """Only the event loop's thread may use the cache."""

    def __init__(self) -> None:
        self.histogram = RequestHistogram()
        self.gangs = Gangs()
        self.nodes: dict[str, Node] = {}
        self.pods: dict[PodUid, Pod] = {}
        """Every pod that has not finished, bound or not."""
        self.waiting: dict[PodUid, Pod] = {}
        """The pods that request our resources, and that a scheduler has marked unschedulable."""
        self.reservations: dict[PodUid, Reservation] = {}
        """A reservation lasts from our answer to a filter call until the watch shows the pod bound."""
        self.nominations: dict[PodUid, Reservation] = {}
        """A nomination holds capacity for a pod while the pods that use it end."""
        self.changed: set[str] = set()
        """The nodes on which capacity may have been freed. The requeuer empties this set."""
        self.generation = 0
        """This number grows whenever capacity may have been freed."""
        self.on_pod: Callable[[Pod | None, Pod | None], object] = lambda before, after: None
        self._bound: dict[str, dict[PodUid, Pod]] = {}
        self._departed: dict[PodUid, tuple[Pod, float | None]] = {}
        """Pods that have left the API server, and may hold a GPU that their node has yet to publish.

        They stay in `_bound` until this time, which the next call of `expire` sets.
        """
        self._released: set[PodUid] = set()
        """The pods whose allocations their nodes have published and then dropped."""
        self._recently_changed: deque[str] = deque(maxlen=256)
        self._table = NodeTable()
        self._dirty: dict[str, None] = {}

    @property
    def table(self) -> NodeTable:
        if self._dirty:
            reserved: dict[str, list[Pod]] = {}
            for reservation in self.reservations.values():
                reserved.setdefault(reservation.pod.node, []).append(reservation.pod)
            for name in self._dirty:
                if name in self.nodes:
                    # Pods with a plan come first, since their places were reserved. The node places the rest
                    # oldest first.
                    bound = sorted(
                        self._bound.get(name, {}).values(),
                        key=lambda p: (names.PLAN not in p.annotations, p.created),
                    )
                    self._table.put(NodeInfo.of(self.nodes[name], [*bound, *reserved.get(name, ())]))
                else:
                    self._table.drop(name)
            self._dirty = {}
        return self._table

    def info(self, name: str) -> NodeInfo | None:
        table = self.table
        return table.info(table.columns[name]) if name in table.columns else None

    def _invalidate(self, name: str) -> None:
        self._dirty[name] = None
        self._capacity_freed(name)

    def _capacity_freed(self, name: str) -> None:
        self.generation += 1
        self.changed.add(name)
        self._recently_changed.append(name)

    def set_node(self, node: Node) -> None:
        before, self.nodes[node.name] = self.nodes.get(node.name), node
        if before is None or replace(before, published=node.published) != node:
            self._invalidate(node.name)
        if before and before.state and node.state:
            for uid in (_holders(before.state) - _holders(node.state)) & self._bound.get(
                node.name, {}
            ).keys():
                if uid in self._departed:
                    self._unbind(self._departed[uid][0])
                else:
                    self._released.add(uid)

    def remove_node(self, name: str) -> None:
        if self.nodes.pop(name, None):
            self._invalidate(name)

    def set_pod(self, pod: Pod) -> None:
        before, self.pods[pod.uid] = self.pods.get(pod.uid), pod
        if before is None:
            self.histogram.observe(pod)
            if pod.uid in self._departed:
                self._unbind(self._departed[pod.uid][0])
        if pod.is_unschedulable and pod.limits and not pod.node:
            if pod.uid not in self.waiting:
                # Capacity may have been freed since the pod was marked unschedulable.
                self.changed.update(self._recently_changed)
            self.waiting[pod.uid] = pod
        elif pod.node and pod != before:
            self._bound.setdefault(pod.node, {})[pod.uid] = pod
            self.waiting.pop(pod.uid, None)
            self.nominate(pod.uid, None)
            if (reservation := self.reservations.get(pod.uid)) and reservation.pod == pod:
                del self.reservations[pod.uid]
            else:
                self.release(pod.uid)
                self._invalidate(pod.node)
        if pod != before:
            self.gangs.change(before, pod)
            self.on_pod(before, pod)

    def remove_pod(self, uid: PodUid) -> None:
        """The pod's allocation still counts for as long as its node publishes it."""
        self.release(uid)
        self.nominate(uid, None)
        self.waiting.pop(uid, None)
        if (pod := self.pods.pop(uid, None)) and pod.node:
            if self._may_withhold_ids(pod):
                self._departed[uid] = pod, None
                self._bound[pod.node][uid] = replace(
                    pod, terminating=True, cpu=0, memory=0, other_resources=()
                )
                self._invalidate(pod.node)
            else:
                self._unbind(pod)
        self.gangs.change(pod, None)
        self.on_pod(pod, None)

    def _may_withhold_ids(self, pod: Pod) -> bool:
        """Whether the node may still keep more IDs off the kubelet's lists for this pod than its own."""
        if not pod.limits or pod.uid in self._released or not (node := self.nodes.get(pod.node)):
            return False
        return node.has_one_pool or pod.has_percent_alone

    def _unbind(self, pod: Pod) -> None:
        self._departed.pop(pod.uid, None)
        self._released.discard(pod.uid)
        del self._bound[pod.node][pod.uid]
        if not self._bound[pod.node]:
            del self._bound[pod.node]
        self._invalidate(pod.node)

    def reserve(self, pod: Pod, node: str, allocation: Allocation | None, expires: float) -> None:
        """The allocation must have been worked out from a snapshot of the current table."""
        self.release(pod.uid)
        info, planned = self.info(node), pod.planned(node, allocation)
        assert info
        self.reservations[pod.uid] = Reservation(planned, allocation, expires)
        self._table.put(info.plus(planned, allocation))

    def confirm(self, uid: PodUid, expires: float) -> Pod | None:
        """Renews a reservation, and returns the pod with its current plan.

        Returns None if the node has since allocated that capacity to another pod.
        """
        reservation = self.reservations.get(uid)
        info = reservation and self.info(reservation.pod.node)
        if not reservation or not info or not info.still_holds(reservation.pod):
            self.release(uid)
            return None
        allocation = info.allocation_of(reservation.pod)
        self.reservations[uid] = Reservation(
            planned := reservation.pod.planned(info.node.name, allocation), allocation, expires
        )
        return planned

    def release(self, uid: PodUid) -> None:
        if reservation := self.reservations.pop(uid, None):
            self._invalidate(reservation.pod.node)

    def nominate(self, uid: PodUid, reservation: Reservation | None) -> None:
        if before := self.nominations.pop(uid, None):
            self._capacity_freed(before.pod.node)
        if reservation:
            self.nominations[uid] = reservation

    def renew_nominations(self, pods: Iterable[Pod], now: float) -> None:
        for pod in pods:
            if reservation := self.nominations.get(pod.uid):
                self.nominations[pod.uid] = reservation._replace(expires=now + NOMINATED_SECONDS)

    def is_being_freed(self, *pods: Pod) -> bool:
        """Whether pods are terminating on these pods' nominated nodes, and will free enough for them."""
        infos, is_ending = dict[str, NodeInfo](), False
        with self.snapshot_for(*pods) as table:
            for reservation in (self.nominations.get(pod.uid) for pod in pods):
                if reservation is None or (node := reservation.pod.node) not in table.columns:
                    return False
                info, pod = infos.get(node) or table.info(table.columns[node]), reservation.pod
                is_ending, info = (
                    is_ending or bool(info.terminating_pods),
                    info.minus(info.terminating_pods).with_pending_pods(),
                )
                allocation = info.fit(pod, pod.request())
                if isinstance(allocation, Refusal) or lacking_resource(pod, info):
                    return False
                infos[node] = info.plus(pod, allocation)
        return is_ending

    @property
    def has_uncounted_reservations(self) -> bool:
        """Whether capacity is set aside for pods that kube-scheduler does not count yet."""
        return bool(self.nominations) or any(
            reservation.pod.gang for reservation in self.reservations.values()
        )

    def expire(self, now: float) -> None:
        for uid in _expired(self.reservations, now):
            self.release(uid)
        for uid in _expired(self.nominations, now):
            self.nominate(uid, None)
        for uid, (pod, until) in list(self._departed.items()):
            if until is None:
                self._departed[uid] = pod, now + DEPARTED_SECONDS
            elif until <= now:
                self._unbind(pod)

    @contextlib.contextmanager
    def snapshot_for(self, *pods: Pod) -> Iterator[NodeTable]:
        """Yields the table as these pods see it, and then undoes all changes to it.

        Their own reservations are left out. The nominations of pods with at least their priority count as
        allocated.
        """
        table, own, priority = self.table, {pod.uid for pod in pods}, min(pod.priority for pod in pods)
        with table.draft():
            for uid in own & self.reservations.keys():
                if (node := self.reservations[uid].pod.node) in table.columns:
                    table.put(table.info(table.columns[node]).minus([uid]))
            for uid, (other, allocation, _, without_eviction) in self.nominations.items():
                # A pod that waits for a gang to finish must not block that gang's replacement pods.
                if without_eviction and self.gangs.is_partially_running(pods[0]):
                    continue
                if uid not in own and other.priority >= priority and other.node in table.columns:
                    info = table.info(table.columns[other.node])
                    if uid not in info.pods:
                        table.put(info.plus(replace(other, is_unevictable=True), allocation))
            yield table


def _holders(state: NodeState) -> set[PodUid]:
    return {*state.of(SLICES), *state.of(WHOLE_GPUS)}


def _expired(reservations: dict[PodUid, Reservation], now: float) -> list[PodUid]:
    return [uid for uid, reservation in reservations.items() if reservation.expires <= now]
