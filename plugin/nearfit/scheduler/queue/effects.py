"""What the dispatcher wants done. Any of it may be lost, or done late."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nearfit.model.units import PodUid
from nearfit.scheduler.cache.gangs import Gangs
from nearfit.scheduler.framework.pods import GangName, Pod


class Release(NamedTuple):
    """Remove the pod's gate, or make kube-scheduler look at it again."""

    pod: Pod


class RequestPlan(NamedTuple):
    """Ask a planner, through an annotation on the first pod."""

    planner: str
    ticket: str
    pods: Sequence[Pod]


class Bind(NamedTuple):
    """The witnesses come only after all the others have been written. The outcome must be reported."""

    gang: GangName
    first: Sequence[Pod]
    last: Sequence[Pod]


class Refuse(NamedTuple):
    """Fail the bind calls that are being held for these."""

    uids: Sequence[PodUid]
    reason: str


class Evict(NamedTuple):
    """Evict. One of each whole gang is marked first and goes last, so that a successor can finish."""

    victims: Sequence[Pod]
    marks: Sequence[Pod]
    reason: str
    message: str

    @classmethod
    def for_preemptor(cls, preemptor: Pod, victims: Sequence[Pod], gangs: Gangs) -> "Evict":
        # By UID, as kube-scheduler does: a victim's owner may have no right to the other's name.
        return cls(victims, gangs.marks(victims), "Preempted", f"Preempted by pod {preemptor.uid}")


class Unmark(NamedTuple):
    """The gang is not to be ended after all."""

    pod: Pod


class RecordEvent(NamedTuple):
    """Post an event on the pods, and on the PodGroup if its UID is given."""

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
