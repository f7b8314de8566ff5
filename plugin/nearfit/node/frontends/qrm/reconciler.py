"""What happens to QRM's entries without a call: they follow their pods' specs, and end with their pods."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace

from nearfit.config.knobs import KnobRule
from nearfit.kube.pods import Pod
from nearfit.model.errors import NearfitError
from nearfit.model.gpu_memory_nodes import cpuless_nodes
from nearfit.model.qrm import Entry, Role
from nearfit.model.state import Books
from nearfit.model.units import LARGEST_QUANTITY, NumaId, PodUid
from nearfit.node.manager.pod_snapshot import Sighting
from nearfit.placement.qrm.policy import remove

_PERIOD = 5


class Upkeep:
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

    def apply(self, books: Books, sighting: Sighting, now: float) -> Books:
        self._has_rebooted |= books.boot_id not in ("", sighting.boot_id)
        if now >= self._cpusets_due and sighting.cgroups:
            self._cpusets_due, self.forbidden = now + _PERIOD, _forbidden(books, sighting)
        if now < self._due or not (books.qrm or self._missing_since):
            return books
        self._due = now + min(_PERIOD, self._grace)
        missing = (pod for pod in books.qrm if _is_missing(pod, sighting))
        self._missing_since = {pod: self._missing_since.get(pod, now) for pod in missing}
        if not (self._has_rebooted and sighting.in_grace):
            books = remove(
                books, *(pod for pod, since in self._missing_since.items() if now - since >= self._grace)
            )
        api, fresh = sighting.api, {}
        for uid, entries in books.qrm.items():
            pod = api.get(uid) if api else None
            # A knob's value is fixed once set, so it waits for the annotations that might choose it.
            if pod or not api:
                fresh[uid] = {name: self._refreshed(name, entry, pod) for name, entry in entries.items()}
        changed = {uid: entries for uid, entries in fresh.items() if entries != books.qrm[uid]}
        return replace(books, qrm={**books.qrm, **changed}) if changed else books

    def _refreshed(self, container: str, entry: Entry, pod: Pod | None) -> Entry:
        for name in self._knobs.keys() - entry.knobs.keys():
            with contextlib.suppress(NearfitError):
                knob = self._knobs[name].knob(entry.level, pod.annotations if pod else {})
                entry = replace(entry, knobs=entry.knobs | {name: knob})
        return _resized(container, entry, pod.memory_requests) if pod and entry.follows_spec else entry


def _forbidden(books: Books, sighting: Sighting) -> frozenset[NumaId]:
    nodes = cpuless_nodes(books.machine)
    parents = {cgroup.parent for cgroup in sighting.cgroups.values()} if nodes else ()
    return frozenset(node for parent in parents for node in parent.forbidden(nodes))


def _is_missing(uid: PodUid, sighting: Sighting) -> bool:
    """A pod is granted before it has a cgroup, and keeps one after the API server has let it go."""
    if uid in sighting.cgroups:
        return False
    if sighting.api is None:
        return True
    pod = sighting.api.get(uid)
    return sighting.api.is_current and (pod is None or pod.finished)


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
