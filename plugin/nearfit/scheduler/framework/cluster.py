"""The cluster's books: what the nodes publish, the pods that they have yet to place, and our promises."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from nearfit.model import names
from nearfit.model.allocation import SLICES, Allocation
from nearfit.model.units import PodUid
from nearfit.placement.fit import Refusal
from nearfit.scheduler.framework.gangs import Gangs
from nearfit.scheduler.framework.mix import Mix
from nearfit.scheduler.framework.nodes import Node, View
from nearfit.scheduler.framework.plugins.resources import lack
from nearfit.scheduler.framework.pods import Pod
from nearfit.scheduler.framework.table import Table

RESERVED_SECONDS, BOUND_SECONDS = 30, 300
# Longer than kube-scheduler's 5 minutes between tries, each of which renews it.
NOMINATED_SECONDS = 400


class Promise(NamedTuple):
    pod: Pod
    """With its node and its plan."""
    allocation: Allocation | None
    expires: float
    is_patient: bool = False
    """Nobody is being ended for it."""


class Cluster:
    """Not safe for threads."""

    def __init__(self) -> None:
        self.mix = Mix()
        self.gangs = Gangs()
        self.nodes: dict[str, Node] = {}
        self.pods: dict[PodUid, Pod] = {}
        """All that have not finished, bound or not."""
        self.waiting: dict[PodUid, Pod] = {}
        """Those of them that ask for something of ours, and that a scheduler has turned down."""
        self.reservations: dict[PodUid, Promise] = {}
        """From our answer to a filter call until the pod is seen bound."""
        self.nominations: dict[PodUid, Promise] = {}
        """Room that is being freed for a preemptor."""
        self.changed: set[str] = set()
        """Nodes that may have gained room. Whoever wakes waiting pods empties it."""
        self.openings = 0
        """It grows whenever one may have."""
        self.on_pod: Callable[[Pod | None, Pod | None], object] = lambda before, after: None
        self._bound: dict[str, dict[PodUid, Pod]] = {}
        self._changed_of_late: deque[str] = deque(maxlen=256)
        self._table = Table()
        self._dirty: dict[str, None] = {}

    @property
    def table(self) -> Table:
        if self._dirty:
            promised: dict[str, list[Pod]] = {}
            for promise in self.reservations.values():
                promised.setdefault(promise.pod.node, []).append(promise.pod)
            for name in self._dirty:
                if name in self.nodes:
                    # A pod with a plan has been promised its place. The node takes the rest oldest first.
                    bound = sorted(
                        self._bound.get(name, {}).values(),
                        key=lambda p: (names.PLAN not in p.annotations, p.created),
                    )
                    self._table.put(View.of(self.nodes[name], [*bound, *promised.get(name, ())]))
                else:
                    self._table.drop(name)
            self._dirty = {}
        return self._table

    def view(self, name: str) -> View | None:
        table = self.table
        return table.view(table.columns[name]) if name in table.columns else None

    def _touch(self, name: str) -> None:
        self._dirty[name] = None
        self._open(name)

    def _open(self, name: str) -> None:
        self.openings += 1
        self.changed.add(name)
        self._changed_of_late.append(name)

    def set_node(self, node: Node) -> None:
        before, self.nodes[node.name] = self.nodes.get(node.name), node
        if before is None or replace(before, published=node.published) != node:
            self._touch(node.name)

    def remove_node(self, name: str) -> None:
        if self.nodes.pop(name, None):
            self._touch(name)

    def set_pod(self, pod: Pod) -> None:
        before, self.pods[pod.uid] = self.pods.get(pod.uid), pod
        if before is None:
            self.mix.observe(pod)
        if pod.turned_down and pod.limits and not pod.node:
            if pod.uid not in self.waiting:
                # Room may have appeared since it was turned down.
                self.changed.update(self._changed_of_late)
            self.waiting[pod.uid] = pod
        elif pod.node and pod != before:
            self._bound.setdefault(pod.node, {})[pod.uid] = pod
            self.waiting.pop(pod.uid, None)
            self.nominate(pod.uid, None)
            if (promise := self.reservations.get(pod.uid)) and promise.pod == pod:
                del self.reservations[pod.uid]
            else:
                self.release(pod.uid)
                self._touch(pod.node)
        if pod != before:
            self.gangs.change(before, pod)
            self.on_pod(before, pod)

    def remove_pod(self, uid: PodUid) -> None:
        """Its grant stays for as long as its node publishes it."""
        self.release(uid)
        self.nominate(uid, None)
        self.waiting.pop(uid, None)
        if (pod := self.pods.pop(uid, None)) and pod.node:
            del self._bound[pod.node][uid]
            if not self._bound[pod.node]:
                del self._bound[pod.node]
            self._touch(pod.node)
        self.gangs.change(pod, None)
        self.on_pod(pod, None)

    def reserve(self, pod: Pod, node: str, allocation: Allocation | None, expires: float) -> None:
        """The grant must come from the table as it is, less the nominations."""
        self.release(pod.uid)
        view, planned = self.view(node), pod.planned(node, allocation)
        assert view
        self.reservations[pod.uid] = Promise(planned, allocation, expires)
        self._table.put(view.plus(planned, allocation))

    def confirm(self, uid: PodUid, expires: float) -> Pod | None:
        """The reserved pod with its plan as it now stands. None if the node has since given the room away."""
        promise = self.reservations.get(uid)
        view = promise and self.view(promise.pod.node)
        if not promise or not view or (promise.allocation and uid not in view.state.of(SLICES)):
            self.release(uid)
            return None
        allocation = view.state.of(SLICES).get(uid)
        self.reservations[uid] = Promise(
            planned := promise.pod.planned(view.node.name, allocation), allocation, expires
        )
        return planned

    def release(self, uid: PodUid) -> None:
        if promise := self.reservations.pop(uid, None):
            self._touch(promise.pod.node)

    def nominate(self, uid: PodUid, promise: Promise | None) -> None:
        if before := self.nominations.pop(uid, None):
            self._open(before.pod.node)
        if promise:
            self.nominations[uid] = promise

    def renew_nominations(self, pods: Iterable[Pod], now: float) -> None:
        for pod in pods:
            if promise := self.nominations.get(pod.uid):
                self.nominations[pod.uid] = promise._replace(expires=now + NOMINATED_SECONDS)

    def is_being_freed(self, *pods: Pod) -> bool:
        """Whether pods are ending where these were nominated, and that will still be enough."""
        views, is_ending = dict[str, View](), False
        with self.seen_by(*pods) as table:
            for promise in (self.nominations.get(pod.uid) for pod in pods):
                if promise is None or (node := promise.pod.node) not in table.columns:
                    return False
                view, pod = views.get(node) or table.view(table.columns[node]), promise.pod
                is_ending, view = is_ending or bool(view.leaving), view.minus(view.leaving).with_waiters()
                allocation = view.fit(pod, pod.request())
                if isinstance(allocation, Refusal) or lack(pod, view):
                    return False
                views[node] = view.plus(pod, allocation)
        return is_ending

    @property
    def keeps_room(self) -> bool:
        """For pods that kube-scheduler does not count yet."""
        return bool(self.nominations) or any(promise.pod.gang for promise in self.reservations.values())

    def expire(self, now: float) -> None:
        for uid in _expired(self.reservations, now):
            self.release(uid)
        for uid in _expired(self.nominations, now):
            self.nominate(uid, None)

    @contextlib.contextmanager
    def seen_by(self, *pods: Pod) -> Iterator[Table]:
        """A draft of the table, without them, and less the room kept for at least their priority."""
        table, own, priority = self.table, {pod.uid for pod in pods}, min(pod.priority for pod in pods)
        with table.draft():
            for uid in own & self.reservations.keys():
                if (node := self.reservations[uid].pod.node) in table.columns:
                    table.put(table.view(table.columns[node]).minus([uid]))
            for uid, (other, allocation, _, is_patient) in self.nominations.items():
                # Whoever waits for a gang to end must let it be made whole.
                if is_patient and self.gangs.is_half_alive(pods[0]):
                    continue
                if uid not in own and other.priority >= priority and other.node in table.columns:
                    view = table.view(table.columns[other.node])
                    if uid not in view.pods:
                        table.put(view.plus(replace(other, stays=True), allocation))
            yield table


def _expired(promises: dict[PodUid, Promise], now: float) -> list[PodUid]:
    return [uid for uid, promise in promises.items() if promise.expires <= now]
