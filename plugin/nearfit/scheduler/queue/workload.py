"""A workload is a gated pod or a gang. Its pods are scheduled together or not at all."""

from collections.abc import Container, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from nearfit.model.units import PodUid
from nearfit.scheduler.cache.gangs import PodGroup
from nearfit.scheduler.framework.pods import GangName, Pod
from nearfit.scheduler.queue.sorted_queue import Position

_FIRST_BACKOFF, _LONGEST_BACKOFF = 2, 120
# The cause of kube-scheduler's rejection may be temporary.
_REJECTION_SECONDS = 15
# A gang that preempted and then could not start has evicted pods in vain, and would do so again.
_PREEMPTION_PAUSE_SECONDS = 600


class State(StrEnum):
    PENDING = "pending"
    """The workload waits for members, for its PodGroup, or for another gate's removal."""
    QUEUED = "queued"
    DISPATCHED = "dispatched"
    """A remote planner is working on the workload."""
    RESERVED = "reserved"
    """All the workload's capacity is reserved, and it waits for kube-scheduler."""
    BINDING = "binding"
    BACKOFF = "resting"
    """An attempt has failed, and the workload holds nothing until the next."""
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
class Retries:
    """What a workload's failed attempts mean for its next one. Only these methods change it."""

    failures: int = 0
    rejected_nodes: dict[Hashable, set[str]] = field(default_factory=dict)
    """By pod shape, the nodes that kube-scheduler rejected for a reason that nearfit cannot see."""
    rejected_until: float = 0
    preempted_at: float = float("-inf")
    may_preempt_at: float = 0

    def reject(self, pod: Pod, node: str) -> None:
        self.rejected_nodes.setdefault(pod.shape, set()).add(node)

    def expire_rejections(self, now: float) -> None:
        if now >= self.rejected_until:
            self.rejected_nodes = {}

    def note_preemption(self, now: float) -> None:
        self.preempted_at = now

    def note_failure(self, now: float, *, retry_at_once: bool) -> float:
        """Returns the backoff, in seconds."""
        backoff = 0 if retry_at_once else min(_FIRST_BACKOFF << min(self.failures, 10), _LONGEST_BACKOFF)
        self.rejected_until = now + backoff + _REJECTION_SECONDS
        if self.preempted_at >= self.may_preempt_at:
            self.may_preempt_at = now + _PREEMPTION_PAUSE_SECONDS * 2 ** min(self.failures, 6)
        self.failures += 1
        return backoff

    def note_success(self) -> None:
        self.failures, self.rejected_nodes = 0, {}


@dataclass(slots=True)
class BindProgress:
    """How far a workload's pods have come through kube-scheduler. Only these methods change it."""

    held_calls: set[PodUid] = field(default_factory=set)
    """The pods whose bind calls wait for the rest of the gang."""
    assumed: set[PodUid] = field(default_factory=set)
    """The pods that count as bound. The queue no longer releases their reservations."""
    partially_bound_since: float | None = None
    """This is set while only some of the gang's bindings may have been written."""

    @property
    def is_partial(self) -> bool:
        return self.partially_bound_since is not None

    def hold(self, uid: PodUid) -> None:
        self.held_calls.add(uid)

    def stop_holding(self, uids: Iterable[PodUid]) -> None:
        self.held_calls.difference_update(uids)

    def assume(self, uids: Iterable[PodUid]) -> None:
        self.assumed.update(uids)

    def forget_assumed(self, *, unless_in: Container[PodUid]) -> None:
        self.assumed = {uid for uid in self.assumed if uid in unless_in}

    def set_partial(self, since: float | None) -> None:
        self.partially_bound_since = since


@dataclass(slots=True)
class CapacityWait:
    """A workload's wait for running pods to end, so that it can have their capacity."""

    planned_at: float = float("-inf")
    """When the nominator last chose the pods to wait for."""
    awaited: set[PodUid] = field(default_factory=set)
    since: float = 0
    stalls: int = 0
    stalled_on: set[str] = field(default_factory=set)
    """The nodes on which none of the awaited pods ended in time."""


@dataclass(eq=False, slots=True)
class Workload:
    """Each group of fields has one writer."""

    key: Key
    number: int
    retries: Retries = field(default_factory=Retries)
    binding: BindProgress = field(default_factory=BindProgress)

    # The queue manager writes these.
    state: State = State.PENDING
    reason: str = ""
    message: str = ""
    deadline: float = 0
    """When the workload is reconciled again, even if nothing has changed."""
    position: Position = Position(0, 0, 0)  # noqa: RUF009
    pods: list[Pod] = field(default_factory=list)
    """The waiting pods that must start together."""

    # `reconcile` writes these.
    waiting: list[Pod] = field(default_factory=list)
    """The unbound pods, oldest first."""
    pod_group: PodGroup | None = None
    """The PodGroup that the workload was last reconciled with."""
    is_complete: bool = False
    """Whether the gang has its minimum of bound or succeeded members."""
    eviction_attempts: int = 0
    """How many times in a row the gang's eviction has been ordered."""

    # `PlannerRequests` writes this.
    planner: str = ""

    # The nominator writes this.
    capacity_wait: CapacityWait = field(default_factory=CapacityWait)

    @property
    def gang(self) -> GangName | None:
        return self.key if isinstance(self.key, GangName) else None

    @property
    def kind(self) -> str:
        return "gang" if self.gang else "pod"

    @property
    def priority(self) -> int:
        return min(pod.priority for pod in self.pods or self.waiting)

    @property
    def is_waiting(self) -> bool:
        return bool(self.waiting) and self.state is not State.RUNNING
