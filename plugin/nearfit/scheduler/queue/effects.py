"""The effects that the dispatcher asks for. Any of them may be lost, or carried out late."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nearfit.model.units import PodUid
from nearfit.scheduler.cache.gangs import Gangs
from nearfit.scheduler.framework.pods import GangName, Pod


class Release(NamedTuple):
    """Removes the pod's gate, or makes kube-scheduler try the pod again."""

    pod: Pod


class RequestPlan(NamedTuple):
    """Asks a planner for a plan, through an annotation on the first pod."""

    planner: str
    ticket: str
    pods: Sequence[Pod]


class Bind(NamedTuple):
    """Binds `last` only after all of `first` are bound. The outcome must be reported to `Permit`."""

    gang: GangName
    first: Sequence[Pod]
    last: Sequence[Pod]


class Refuse(NamedTuple):
    """Fails the bind calls that are being held for these pods."""

    uids: Sequence[PodUid]
    reason: str


class Evict(NamedTuple):
    """Evicts the victims.

    If a gang is evicted entirely, one member is marked first and evicted last, so that a new leader can
    finish.
    """

    victims: Sequence[Pod]
    marks: Sequence[Pod]
    reason: str
    message: str

    @classmethod
    def for_preemptor(cls, preemptor: Pod, victims: Sequence[Pod], gangs: Gangs) -> "Evict":
        # The message gives the UID, as kube-scheduler's does, because the victim's owner may not be allowed
        # to see the name.
        return cls(victims, gangs.marks(victims), "Preempted", f"Preempted by pod {preemptor.uid}")


class Unmark(NamedTuple):
    """Removes the eviction mark, because the gang will not be evicted after all."""

    pod: Pod


class RecordEvent(NamedTuple):
    """Records an event on the pods, and on the PodGroup if its UID is given."""

    pods: Sequence[Pod]
    gang: GangName | None
    group_uid: str
    reason: str
    message: str
    warning: bool


class SetStatus(NamedTuple):
    gang: GangName
    status: Mapping[str, str | int]


Effect = Release | RequestPlan | Bind | Refuse | Evict | Unmark | RecordEvent | SetStatus
