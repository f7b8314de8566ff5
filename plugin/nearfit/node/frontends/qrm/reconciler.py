"""What happens to QRM's entries without a call: they follow their pods' specs, and end with their pods."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace

from nearfit.config.knobs import KnobRule
from nearfit.kube.pods import Pod
from nearfit.model.errors import NearfitError
from nearfit.model.gpu_memory_nodes import cpuless_nodes
from nearfit.model.qrm import Entry, Role
from nearfit.model.state import NodeState
from nearfit.model.units import LARGEST_QUANTITY, NumaId, PodUid
from nearfit.node.manager.pod_snapshot import PodSnapshot
from nearfit.placement.qrm.policy import remove

_PERIOD = 5


class QrmReconciler:
    def __init__(self, grace: float, knobs: Mapping[str, KnobRule]) -> None:
        self._grace, self._knobs = grace, knobs
        self._missing_since: dict[PodUid, float] = {}
        self._due = float("-inf")
        self._has_rebooted = False
        self._cpusets_due = float("-inf")
        self.forbidden: frozenset[NumaId] = frozenset()
        """The nodes with no CPUs that a cgroup above the pods does not allow. Any thread may read it."""

    def renew(self, pod: PodUid) -> None:
        """The caller has asked for it, so its grace starts again. A static pod returns with its old UID."""
        self._missing_since.pop(pod, None)

    def apply(self, state: NodeState, snapshot: PodSnapshot, now: float) -> NodeState:
        self._has_rebooted |= state.boot_id not in ("", snapshot.boot_id)
        if now >= self._cpusets_due and snapshot.cgroups:
            self._cpusets_due, self.forbidden = now + _PERIOD, _forbidden(state, snapshot)
        if now < self._due or not (state.qrm or self._missing_since):
            return state
        self._due = now + min(_PERIOD, self._grace)
        missing = (pod for pod in state.qrm if _is_missing(pod, snapshot))
        self._missing_since = {pod: self._missing_since.get(pod, now) for pod in missing}
        if not (self._has_rebooted and snapshot.in_grace):
            state = remove(
                state, *(pod for pod, since in self._missing_since.items() if now - since >= self._grace)
            )
        api, fresh = snapshot.api, {}
        for uid, entries in state.qrm.items():
            pod = api.get(uid) if api else None
            # A knob's value is fixed once set, so it waits for the annotations that might choose it.
            if pod or not api:
                fresh[uid] = {name: self._refreshed(name, entry, pod) for name, entry in entries.items()}
        changed = {uid: entries for uid, entries in fresh.items() if entries != state.qrm[uid]}
        return replace(state, qrm={**state.qrm, **changed}) if changed else state

    def _refreshed(self, container: str, entry: Entry, pod: Pod | None) -> Entry:
        for name in self._knobs.keys() - entry.knobs.keys():
            with contextlib.suppress(NearfitError):
                knob = self._knobs[name].knob(entry.level, pod.annotations if pod else {})
                entry = replace(entry, knobs=entry.knobs | {name: knob})
        return _resized(container, entry, pod.memory_requests) if pod and entry.follows_spec else entry


def _forbidden(state: NodeState, snapshot: PodSnapshot) -> frozenset[NumaId]:
    nodes = cpuless_nodes(state.machine)
    parents = {cgroup.parent for cgroup in snapshot.cgroups.values()} if nodes else ()
    return frozenset(node for parent in parents for node in parent.forbidden(nodes))


def _is_missing(uid: PodUid, snapshot: PodSnapshot) -> bool:
    """A pod is granted before it has a cgroup, and keeps one after the API server has let it go."""
    if uid in snapshot.cgroups:
        return False
    if snapshot.api is None:
        return True
    pod = snapshot.api.get(uid)
    return snapshot.api.is_current and (pod is None or pod.finished)


def _resized(container: str, entry: Entry, requests: Mapping[str, int]) -> Entry:
    if not entry.is_bound:
        size = requests.get(container, entry.quantity)
        return replace(entry, quantity=size) if 0 <= size <= LARGEST_QUANTITY else entry
    # Growing needs room, which only a call can be refused.
    total = sum(requests.values())
    if (
        len(entry.charges) == 1
        and not entry.exclusive
        and entry.role is not Role.POD
        and 0 < total < entry.quantity
    ):
        return replace(entry, quantity=total, charges=dict.fromkeys(entry.charges, total))
    return entry
