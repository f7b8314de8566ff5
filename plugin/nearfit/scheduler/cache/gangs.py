"""PodGroups, and the pods that name them."""

from collections import Counter
from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from nearfit.model.units import PodUid
from nearfit.scheduler.framework.pods import GangName, Pod


class PodGroup(NamedTuple):
    name: GangName
    uid: str
    min_member: int
    """This is at least 1."""
    timeout: float | None = None
    error: str = ""
    """Why the PodGroup cannot be used."""
    status_message: str = ""
    """The message that the dispatcher last wrote in the PodGroup's status."""

    def has_same_spec(self, other: "PodGroup | None") -> bool:
        return other is not None and other._replace(status_message=self.status_message) == self


@dataclass(slots=True)
class Members:
    pods: dict[PodUid, Pod] = field(default_factory=dict)
    """The members that have not finished and are not terminating."""
    bound: int = 0
    owners: Counter[str] = field(default_factory=Counter)
    succeeded: dict[PodUid, str] = field(default_factory=dict)
    """The members that succeeded, each with its controller's UID."""
    succeeded_by: Counter[str] = field(default_factory=Counter)

    @property
    def done(self) -> int:
        """Counts the members that succeeded, apart from those of an earlier job with the same name."""
        return sum(count for owner, count in self.succeeded_by.items() if owner and self.owners[owner])


_NOBODY = Members()


class Gangs:
    def __init__(self) -> None:
        self.groups: Mapping[GangName, PodGroup] = {}
        """This is the informer's own store."""
        self.members: dict[GangName, Members] = {}

    def __getitem__(self, gang: GangName) -> Members:
        return self.members.get(gang, _NOBODY)

    def of(self, gang: GangName) -> Collection[Pod]:
        return self[gang].pods.values()

    def change(self, before: Pod | None, after: Pod | None) -> None:
        for pod, sign in ((before, -1), (after, 1)):
            if pod and (gang := pod.gang) and not pod.terminating:
                members = self.members.setdefault(gang, Members())
                members.bound += sign * bool(pod.node)
                _add(members.owners, pod.owner, sign)
                members.pods[pod.uid] = pod
                if sign < 0:
                    del members.pods[pod.uid]
                self._tidy(gang)

    def set_succeeded(self, gang: GangName, uid: PodUid, owner: str | None) -> None:
        """An owner of None means that the pod has been deleted."""
        members = self.members.setdefault(gang, Members())
        if uid in members.succeeded:
            _add(members.succeeded_by, members.succeeded.pop(uid), -1)
        if owner is not None:
            members.succeeded[uid] = owner
            _add(members.succeeded_by, owner, 1)
        self._tidy(gang)

    def _tidy(self, gang: GangName) -> None:
        if not (self.members[gang].pods or self.members[gang].succeeded):
            del self.members[gang]

    def missing_members(self, gang: GangName, also: Iterable[PodUid] = ()) -> int | None:
        """How many more members must be bound to reach minMember.

        Returns None if the gang has no usable PodGroup.
        """
        if (group := self.groups.get(gang)) is None or group.error:
            return None
        members = self[gang]
        unseen = sum(uid in members.pods and not members.pods[uid].node for uid in also)
        return max(0, group.min_member - members.done - members.bound - unseen)

    def waits_for_gang(self, pod: Pod) -> bool:
        return pod.gang is not None and self.missing_members(pod.gang) != 0

    def is_partially_running(self, pod: Pod) -> bool:
        return pod.gang is not None and self[pod.gang].bound > 0 and self.waits_for_gang(pod)

    def collateral_victims(self, victims: Iterable[Pod], reserved: Container[PodUid] = ()) -> list[Pod]:
        """Returns the other members of each gang that would fall below minMember without the victims."""
        gone, found = {pod.uid: pod.gang for pod in victims}, []
        for gang in filter(None, dict.fromkeys(gone.values())):
            left = [pod for pod in self.of(gang) if (pod.node or pod.uid in reserved) and pod.uid not in gone]
            standing = sum(bool(pod.node) for pod in left) + self[gang].done
            if gang not in self.groups or standing < self.groups[gang].min_member:
                found += left
        return found

    def marks(self, victims: Collection[Pod]) -> list[Pod]:
        """Picks the pod that gets the eviction mark, in each gang whose bound members are all victims."""
        uids, last = {pod.uid for pod in victims}, {pod.gang: pod for pod in victims if pod.gang}
        return [pod for gang, pod in last.items() if all(p.uid in uids for p in self.of(gang) if p.node)]


def _add(counts: Counter[str], key: str, amount: int) -> None:
    counts[key] += amount
    if not counts[key]:
        del counts[key]
