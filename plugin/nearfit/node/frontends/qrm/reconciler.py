"""Keeps QRM's allocations current between calls: they follow their pods' specs, and end with their pods."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace

from nearfit.config.knobs import KnobRule
from nearfit.kube.pods import Pod
from nearfit.model.allocation import QRM, Allocation
from nearfit.model.errors import NearfitError
from nearfit.model.gpu_memory_nodes import cpuless_nodes
from nearfit.model.qrm import Entry, Role
from nearfit.model.state import NodeState
from nearfit.model.units import LARGEST_QUANTITY, NumaId, PodUid
from nearfit.node.manager.pod_snapshot import PodSnapshot
from nearfit.node.manager.protocols import Frontend
from nearfit.node.manager.transaction import Transaction

_PERIOD = 5


class QrmReconciler(Frontend):
    """It runs even when QRM is not served, so that earlier allocations still end with their pods."""

    def __init__(self, grace: float, knobs: Mapping[str, KnobRule], clock: Callable[[], float]) -> None:
        self._grace, self._knobs, self._clock = grace, knobs, clock
        self._missing_since: dict[PodUid, float] = {}
        self._due = float("-inf")
        self._has_rebooted = False
        self._cpusets_due = float("-inf")
        self.forbidden: frozenset[NumaId] = frozenset()
        """The nodes with no CPUs that a cgroup above the pods does not allow. Any thread may read it."""

    def renew(self, pod: PodUid) -> None:
        """Restarts the grace of a pod that the caller asked for. A static pod returns with its old UID."""
        self._missing_since.pop(pod, None)

    def sync(self, transaction: Transaction, pods: PodSnapshot) -> None:
        state, now = transaction.state, self._clock()
        self._has_rebooted |= state.boot_id not in ("", pods.boot_id)
        if now >= self._cpusets_due and pods.cgroups:
            self._cpusets_due, self.forbidden = now + _PERIOD, _forbidden(state, pods)
        if now < self._due or not (state.of(QRM) or self._missing_since):
            return
        self._due = now + min(_PERIOD, self._grace)
        missing = (pod for pod in state.of(QRM) if _is_missing(pod, pods))
        self._missing_since = {pod: self._missing_since.get(pod, now) for pod in missing}
        if not (self._has_rebooted and pods.in_grace):
            ended = [pod for pod, since in self._missing_since.items() if now - since >= self._grace]
            transaction.release(QRM, ended)
        for uid, allocation in transaction.state.of(QRM).items():
            pod = pods.api.get(uid) if pods.api else None
            # A knob's value is fixed once set, so it waits for the annotations that might choose it.
            if pod or not pods.api:
                entries = {name: self._refreshed(name, entry, pod) for name, entry in allocation.qrm.items()}
                if entries != allocation.qrm:
                    transaction.restore(Allocation.of_qrm(uid, entries))

    def _refreshed(self, container: str, entry: Entry, pod: Pod | None) -> Entry:
        for name in self._knobs.keys() - entry.knobs.keys():
            with contextlib.suppress(NearfitError):
                knob = self._knobs[name].knob(entry.level, pod.annotations if pod else {})
                entry = replace(entry, knobs=entry.knobs | {name: knob})
        return _resized(container, entry, pod.memory_requests) if pod and entry.follows_spec else entry


def _forbidden(state: NodeState, pods: PodSnapshot) -> frozenset[NumaId]:
    nodes = cpuless_nodes(state.machine)
    parents = {cgroup.parent for cgroup in pods.cgroups.values()} if nodes else ()
    return frozenset(node for parent in parents for node in parent.forbidden(nodes))


def _is_missing(uid: PodUid, pods: PodSnapshot) -> bool:
    """A pod gets its allocation before it has a cgroup, and keeps its cgroup after its object is deleted."""
    if uid in pods.cgroups:
        return False
    if pods.api is None:
        return True
    pod = pods.api.get(uid)
    return pods.api.is_current and (pod is None or pod.finished)


def _resized(container: str, entry: Entry, requests: Mapping[str, int]) -> Entry:
    if not entry.is_bound:
        size = requests.get(container, entry.quantity)
        return replace(entry, quantity=size) if 0 <= size <= LARGEST_QUANTITY else entry
    # We only shrink here. Growing needs room, and only a call can be refused for the lack of it.
    total = sum(requests.values())
    if (
        len(entry.charges) == 1
        and not entry.exclusive
        and entry.role is not Role.POD
        and 0 < total < entry.quantity
    ):
        return replace(entry, quantity=total, charges=dict.fromkeys(entry.charges, total))
    return entry
