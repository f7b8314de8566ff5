"""Decides who is charged for a pod: its cluster in full, and that cluster's users in equal parts."""

from collections.abc import Mapping
from typing import NamedTuple

from nearfit.ray.objects import CLUSTER, Name, OwnerRef, RayObject
from nearfit.ray.records import Record

_USING = ("Initializing", "Waiting", "Running")


class Charge(NamedTuple):
    record: Record
    since: float = 0
    """A job that borrows a cluster is not charged for the time before its own start."""
    starts: tuple[float, ...] = (0,)
    """The start times of all the cluster's current users, in order."""
    until: float | None = None
    """A job that has ended is charged for its cluster only until another job borrows it."""

    @property
    def share(self) -> float:
        return 1 / len(self.starts) if self.until is None else 0

    def seconds(self, start: float, end: float) -> float:
        """Returns this user's part of the time from `start` to `end`."""
        start, end = max(start, self.since), min(end, self.until or end)
        stretches = enumerate(zip(self.starts, (*self.starts[1:], end), strict=True), 1)
        return sum(max(0, min(end, last) - max(start, first)) / users for users, (first, last) in stretches)


class Charges:
    """Finds the charges for pods, given the Ray objects at one moment."""

    def __init__(self, records: Mapping[Name, Record]) -> None:
        self._records = records
        self._borrowers: dict[Name, list[Record]] = {}
        self._named_by: dict[Name, Record] = {}
        for name, record in records.items():
            found = record.object
            if name.kind == CLUSTER or found.status is None:
                continue
            for cluster in (found.borrows,) if found.borrows else found.status.clusters:
                if found.borrows is None:
                    self._named_by[Name(name.namespace, CLUSTER, cluster)] = record
                elif found.status.deployment in _USING:
                    self._borrowers.setdefault(Name(name.namespace, CLUSTER, cluster), []).append(record)

    def _find(self, owner_ref: OwnerRef | None) -> Record | None:
        record = self._records.get(owner_ref.name) if owner_ref else None
        return record if owner_ref and record and owner_ref.uid in ("", record.object.uid) else None

    def of(self, parent: OwnerRef | None, former: OwnerRef | None) -> tuple[list[Charge], OwnerRef | None]:
        """Returns a pod's charges and its owner.

        Pass that owner as `former` in the next call, because a terminating pod can outlast its cluster.
        """
        direct = self._find(parent)
        if direct is None or direct.object.name.kind != CLUSTER:
            owner = direct or self._find(former)
            return [Charge(owner)] if owner else [], former
        cluster = direct.object
        owner = self._find(cluster.origin) if cluster.origin else self._named_by.get(cluster.name)
        users = [(job, _start(job.object)) for job in self._borrowers.get(cluster.name, ())]
        charges = [Charge(direct)]
        if owner and users and owner.object.is_finished:
            charges.append(Charge(owner, until=min(since for _, since in users)))
        elif owner:
            users.append((owner, 0))
        starts = tuple(sorted(since for _, since in users))
        charges += [Charge(user, since, starts) for user, since in users]
        return charges, OwnerRef(owner.object.name, owner.object.uid) if owner else None


def _start(job: RayObject) -> float:
    return (job.status and job.status.started) or job.created or 0
