"""The queue manager. What a workload holds follows from its state, so every change of state is made here."""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from nearfit.model.units import PodUid
from nearfit.scheduler.cache.cluster import Cache
from nearfit.scheduler.cache.gangs import PodGroup
from nearfit.scheduler.framework.pods import Pod
from nearfit.scheduler.queue.effects import Effect, RecordEvent, Refuse
from nearfit.scheduler.queue.shares import NamespaceShares
from nearfit.scheduler.queue.sorted_queue import Position, Queue
from nearfit.scheduler.queue.workload import NEXT, Key, State, Workload

# kube-scheduler may back off for 4 s, and gives up on a bind call after 150.
SHORTEST_TIMEOUT, LONGEST_TIMEOUT = 5, 120
_IN_QUEUE = (State.QUEUED, State.DISPATCHED)
_IN_FLIGHT = (State.DISPATCHED, State.RESERVED)
_RESERVING = (State.RESERVED, State.BINDING)
_WITHOUT_DEADLINE = (State.PENDING, State.QUEUED, State.RUNNING)
_BEFORE_ALL_PRIORITIES = -(2**32)
_MOST_PODS_PER_EVENT = 16


@dataclass(frozen=True, slots=True)
class QueueOptions:
    schedulers: Collection[str] = ("nearfit",)
    fifo: bool = False
    reserve_after: float = 30
    """How long a workload waits before capacity is reserved for it as pods end."""
    gang_timeout: float = 30
    max_in_flight: int = 64
    """How many workloads may wait for a planner or for kube-scheduler. The rest stay in the queue."""


@dataclass
class QueueStats:
    dispatches: Counter[tuple[str, str]] = field(default_factory=Counter)
    """The count for each planner and result. The dispatcher's own plans have an empty planner."""
    victims: int = 0
    failures: Counter[str] = field(default_factory=Counter)
    on_wait: Callable[[str, float], object] = lambda kind, seconds: None
    """This gets the seconds from each workload's creation to its reservation."""


class QueueManager:
    def __init__(self, cache: Cache, options: QueueOptions, stats: QueueStats) -> None:
        self.cache, self.options, self.stats, self.now = cache, options, stats, 0.0
        self.workloads: dict[Key, Workload] = {}
        self.queue = Queue[Workload]()
        self.shares = NamespaceShares(cache, self.queue.add_share, enabled=not options.fifo)
        self.in_flight: set[Workload] = set()
        """The workloads that wait for a planner or for kube-scheduler."""
        self.with_deadline: set[Workload] = set()
        self.reserved_for: Workload | None = None
        """The one workload for which capacity is reserved as running pods end."""
        self._dirty: dict[Key, None] = {}
        self._status_changed: set[Key] = set()
        self._effects: list[Effect] = []
        self._numbers = itertools.count()

    def workload(self, key: Key) -> Workload:
        """Creates the workload if it is new."""
        return self.workloads.get(key) or self.workloads.setdefault(key, Workload(key, next(self._numbers)))

    def pod_group(self, workload: Workload) -> PodGroup | None:
        return self.cache.gangs.groups.get(workload.gang) if workload.gang else None

    def timeout(self, workload: Workload) -> float:
        group = self.pod_group(workload)
        wanted = group.timeout if group and group.timeout else self.options.gang_timeout
        return min(max(wanted, SHORTEST_TIMEOUT), LONGEST_TIMEOUT)

    # What the other parts of the dispatcher have yet to do.

    @property
    def has_dirty(self) -> bool:
        return bool(self._dirty)

    def mark_dirty(self, key: Key) -> None:
        """The workload will be reconciled before the next decision."""
        self._dirty[key] = None

    def mark_overdue_dirty(self, now: float) -> None:
        # `PlannerRequests` watches the deadlines of dispatched workloads.
        due = (w for w in self.with_deadline if now >= w.deadline and w.state is not State.DISPATCHED)
        for workload in sorted(due, key=lambda workload: workload.number):
            self.mark_dirty(workload.key)

    def take_dirty(self) -> Iterable[Key]:
        dirty, self._dirty = self._dirty, {}
        return dirty

    def mark_status_changed(self, key: Key) -> None:
        self._status_changed.add(key)

    def take_status_changes(self) -> set[Key]:
        changed, self._status_changed = self._status_changed, set()
        return changed

    def emit(self, *effects: Effect) -> None:
        self._effects += effects

    def take_effects(self) -> list[Effect]:
        effects, self._effects = self._effects, []
        return effects

    def record_event(self, workload: Workload, reason: str, message: str, *, warning: bool = True) -> None:
        group = self.pod_group(workload)
        pods = [pod for pod in workload.waiting[:_MOST_PODS_PER_EVENT] if pod.uid in self.cache.pods]
        self.emit(RecordEvent(pods, workload.gang, group.uid if group else "", reason, message, warning))

    # Changes of state.

    def move(
        self, workload: Workload, state: State, reason: str = "", message: str = "", wait: float = 0
    ) -> None:
        """Releases whatever the new state does not hold. The new deadline is `wait` seconds from now."""
        assert state in NEXT[workload.state], (workload.state, state)
        if workload.state is State.QUEUED:
            self.queue.remove(workload)
        if workload.state in _IN_QUEUE and state not in _IN_QUEUE:
            self.clear_nominations(workload)
        if workload.state is State.DISPATCHED and state is not State.DISPATCHED:
            self.shares.remove(self._unassumed(workload))
        if workload.state in _RESERVING and state not in _RESERVING:
            self._unreserve(workload, message)
        workload.state, workload.deadline = state, self.now + wait
        workload.reason, workload.message = reason, message
        if state is State.QUEUED:
            self._enqueue(workload)
        has_deadline = state not in _WITHOUT_DEADLINE or workload.binding.is_partial
        (self.with_deadline.add if has_deadline else self.with_deadline.discard)(workload)
        (self.in_flight.add if state in _IN_FLIGHT else self.in_flight.discard)(workload)
        self.mark_status_changed(workload.key)

    def select_pods(self, workload: Workload, pods: list[Pod]) -> None:
        workload.pods = pods

    def mark_partially_bound(self, workload: Workload) -> None:
        workload.binding.set_partial(self.now)
        self.with_deadline.add(workload)

    def drop(self, key: Key) -> None:
        if workload := self.workloads.pop(key, None):
            workload.binding.set_partial(None)
            if workload.state is State.BINDING:
                workload.binding.assume(pod.uid for pod in workload.pods)
            self.move(workload, State.PENDING, message="the dispatcher has stopped scheduling the pod's gang")

    def clear_nominations(self, workload: Workload) -> None:
        if self.reserved_for is workload:
            self.reserved_for = None
        for pod in workload.pods:
            self.cache.nominate(pod.uid, None)

    def _enqueue(self, workload: Workload) -> None:
        first, rank = workload.pods[0], 0 if self.options.fifo else -workload.priority
        if workload.binding.is_partial:
            rank = _BEFORE_ALL_PRIORITIES
        shape = workload.key if workload.gang or first.uid in self.cache.nominations else first.shape
        workload.position = Position(rank, first.created, workload.number)
        self.queue.add(workload, workload.position, first.namespace, shape)

    def _unassumed(self, workload: Workload) -> list[PodUid]:
        unbound = (pod.uid for pod in workload.pods if not self.cache.pods.get(pod.uid, pod).node)
        return [uid for uid in unbound if uid not in workload.binding.assumed]

    def _unreserve(self, workload: Workload, why: str) -> None:
        self.shares.remove(uids := self._unassumed(workload))
        for uid in uids:
            self.cache.release(uid)
        if held := sorted(workload.binding.held_calls):
            self.emit(Refuse(held, why or "the pod's gang no longer needs this binding"))
            workload.binding.stop_holding(held)
