"""A unit is a gated pod or a gang, and is scheduled whole or not at all."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from nearfit.model.units import PodUid
from nearfit.scheduler.framework.pods import GangName, Pod
from nearfit.scheduler.queue.sorted_queue import Position


class State(StrEnum):
    PENDING = "pending"
    """It lacks something that room would not give it: members, its PodGroup, another gate's removal."""
    QUEUED = "queued"
    DISPATCHED = "dispatched"
    """A planner has it."""
    RESERVED = "reserved"
    """It has all its room, and waits for kube-scheduler."""
    BINDING = "binding"
    BACKOFF = "resting"
    """After a try that failed. It holds nothing."""
    RUNNING = "running"
    EVICTING = "ending"


_ANY_TIME = {State.PENDING, State.RUNNING, State.EVICTING}
NEXT: Mapping[State, set[State]] = {
    State.PENDING: _ANY_TIME | {State.QUEUED},
    State.QUEUED: _ANY_TIME | {State.QUEUED, State.DISPATCHED, State.RESERVED},
    State.DISPATCHED: _ANY_TIME | {State.QUEUED, State.DISPATCHED, State.RESERVED},
    State.RESERVED: _ANY_TIME | {State.BINDING, State.BACKOFF},
    State.BINDING: _ANY_TIME | {State.RESERVED},
    State.BACKOFF: _ANY_TIME | {State.QUEUED},
    State.RUNNING: _ANY_TIME | {State.QUEUED},
    State.EVICTING: _ANY_TIME | {State.QUEUED},
}

Key = GangName | PodUid


@dataclass(slots=True)
class Wait:
    """For the pods whose room is being kept."""

    awaited: set[PodUid] = field(default_factory=set)
    since: float = 0
    stalls: int = 0
    stalled_on: set[str] = field(default_factory=set)


@dataclass(eq=False, slots=True)
class Workload:
    key: Key
    number: int
    state: State = State.PENDING
    reason: str = ""
    message: str = ""
    waiting: list[Pod] = field(default_factory=list)
    """Its unbound pods, oldest first."""
    pods: list[Pod] = field(default_factory=list)
    """Those of them that must start together."""
    deadline: float = 0
    """When its state is looked at again."""
    attempts: int = 0
    position: Position = Position(0, 0, 0)  # noqa: RUF009
    planner: str = ""
    may_preempt_at: float = 0
    wait: Wait = field(default_factory=Wait)
    preempted: float = float("-inf")
    kept: float = float("-inf")
    """When it last chose victims, and room to wait for."""
    rejected_nodes: dict[Hashable, set[str]] = field(default_factory=dict)
    """By shape, nodes that kube-scheduler turned down for a reason that we do not know."""
    rejected_until: float = 0
    held_calls: set[PodUid] = field(default_factory=set)
    """Their bind calls are being held."""
    assumed: set[PodUid] = field(default_factory=set)
    """They count as bound, and their reservations are no longer ours to end."""
    is_complete: bool = False
    eviction_attempts: int = 0
    """How many times in a row its eviction has been ordered."""
    partially_bound_since: float | None = None
    """Since when only some of its bindings may have been written."""

    @property
    def gang(self) -> GangName | None:
        return self.key if isinstance(self.key, GangName) else None

    @property
    def priority(self) -> int:
        return min(pod.priority for pod in self.pods or self.waiting)
