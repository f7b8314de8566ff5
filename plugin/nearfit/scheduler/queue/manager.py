"""Every unit and its state. What a unit holds follows from that state, so all moves go through here."""

import itertools
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from nearfit.model import names
from nearfit.model.units import WHOLE_PERCENT, PodUid
from nearfit.scheduler.cache.cluster import Cache
from nearfit.scheduler.framework.pods import Pod
from nearfit.scheduler.queue.effects import Effect, RecordEvent, Refuse
from nearfit.scheduler.queue.sorted_queue import Position, Queue
from nearfit.scheduler.queue.workload import NEXT, Key, State, Workload

# kube-scheduler may back off for 4 s, and gives up on a bind call after 150.
SHORTEST_TIMEOUT, LONGEST_TIMEOUT = 5, 120
_IN_LINE, _HOLDING = (State.QUEUED, State.DISPATCHED), (State.RESERVED, State.BINDING)
_IDLE = (State.PENDING, State.QUEUED, State.RUNNING)
_MOST_PODS_PER_EVENT = 16


@dataclass(frozen=True, slots=True)
class QueueOptions:
    schedulers: Collection[str] = ("nearfit",)
    fifo: bool = False
    reserve_after: float = 30
    """How long a unit waits before room is kept for it."""
    gang_timeout: float = 30
    max_in_flight: int = 64
    """How many units may be on their way at once. The rest keep their order."""


@dataclass
class QueueStats:
    dispatches: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By planner and result."""
    victims: int = 0
    failures: Counter[str] = field(default_factory=Counter)
    on_wait: Callable[[str, float], object] = lambda kind, seconds: None
    """Is called with the seconds from a workload's creation to its reservation."""


class QueueManager:
    def __init__(self, cache: Cache, options: QueueOptions, stats: QueueStats) -> None:
        self.stats = stats
        self.cache, self.options, self.now = cache, options, 0.0
        self.workloads: dict[Key, Workload] = {}
        self.queue = Queue[Workload]()
        self.effects: list[Effect] = []
        self.dirty: dict[Key, None] = {}
        """Those whose pods or PodGroups have changed."""
        self.changed: set[Key] = set()
        """Those whose owners may have something to learn."""
        self.with_deadline: set[Workload] = set()
        self.in_flight: set[Workload] = set()
        self.reserved_for: Workload | None = None
        self._numbers = itertools.count()
        self._shares: dict[PodUid, tuple[str, int]] = {}
        self._gpu_size, self._sized_at = 1, -1

    def workload(self, key: Key) -> Workload:
        return self.workloads.get(key) or self.workloads.setdefault(key, Workload(key, next(self._numbers)))

    def timeout(self, workload: Workload) -> float:
        group = workload.gang and self.cache.gangs.groups.get(workload.gang)
        wanted = group.timeout if group and group.timeout else self.options.gang_timeout
        return min(max(wanted, SHORTEST_TIMEOUT), LONGEST_TIMEOUT)

    def move(
        self, workload: Workload, state: State, reason: str = "", message: str = "", wait: float = 0
    ) -> None:
        assert state in NEXT[workload.state], (workload.state, state)
        if workload.state is State.QUEUED:
            self.queue.remove(workload)
        if workload.state in _IN_LINE and state not in _IN_LINE:
            self.clear_nominations(workload)
        if workload.state is State.DISPATCHED and state is not State.DISPATCHED:
            self._discount(workload)
        if workload.state in _HOLDING and state not in _HOLDING:
            self._let_go(workload, message)
        workload.state, workload.deadline = state, self.now + wait
        if state is State.QUEUED:
            self._enqueue(workload)
        (
            self.with_deadline.discard
            if state in _IDLE and workload.partially_bound_since is None
            else self.with_deadline.add
        )(workload)
        (self.in_flight.add if state in (State.DISPATCHED, State.RESERVED) else self.in_flight.discard)(
            workload
        )
        self.say(workload, reason, message)

    def drop(self, key: Key) -> None:
        if workload := self.workloads.pop(key, None):
            workload.partially_bound_since = None
            if workload.state is State.BINDING:
                workload.assumed.update(pod.uid for pod in workload.pods)
            self.move(workload, State.PENDING, message="its gang has been given up")

    def say(self, workload: Workload, reason: str, message: str) -> None:
        workload.reason, workload.message = reason, message
        self.changed.add(workload.key)

    def record_event(self, workload: Workload, reason: str, message: str, *, warning: bool = True) -> None:
        group = workload.gang and self.cache.gangs.groups.get(workload.gang)
        pods = [pod for pod in workload.waiting[:_MOST_PODS_PER_EVENT] if pod.uid in self.cache.pods]
        self.effects.append(
            RecordEvent(pods, workload.gang, group.uid if group else "", reason, message, warning)
        )

    def clear_nominations(self, workload: Workload) -> None:
        self.reserved_for = None if self.reserved_for is workload else self.reserved_for
        for pod in workload.pods:
            self.cache.nominate(pod.uid, None)

    def count(self, pod: Pod) -> None:
        """Towards its namespace's share, in thousandths of the largest GPU."""
        if pod.limits and pod.uid not in self._shares and not self.options.fifo:
            if self._gpu_size <= 1 or self._sized_at != len(self.cache.nodes):
                self._gpu_size, self._sized_at = (
                    int(self.cache.table.largest_gpu.max()),
                    len(self.cache.nodes),
                )
            sliced = max(
                pod.total(names.GPU_MEMORY) / self._gpu_size, pod.total(names.GPU_PERCENT) / WHOLE_PERCENT
            )
            share = self._shares[pod.uid] = pod.namespace, round(1000 * (sliced + pod.whole_gpus))
            self.queue.add_share(*share)

    def discount(self, uid: PodUid) -> None:
        if share := self._shares.pop(uid, None):
            self.queue.add_share(share[0], -share[1])

    def _enqueue(self, workload: Workload) -> None:
        first = workload.pods[0]
        # A gang that is partly bound goes before all others.
        rank = (
            -(2**32)
            if workload.partially_bound_since is not None
            else 0
            if self.options.fifo
            else -workload.priority
        )
        shape = workload.key if workload.gang or first.uid in self.cache.nominations else first.shape
        workload.position = Position(rank, first.created, workload.number)
        self.queue.add(workload, workload.position, first.namespace, shape)

    def _discount(self, workload: Workload) -> list[PodUid]:
        unbound = (pod.uid for pod in workload.pods if not self.cache.pods.get(pod.uid, pod).node)
        for uid in (ours := [uid for uid in unbound if uid not in workload.assumed]):
            self.discount(uid)
        return ours

    def _let_go(self, workload: Workload, why: str) -> None:
        for uid in self._discount(workload):
            self.cache.release(uid)
        if workload.held_calls:
            self.effects.append(Refuse(sorted(workload.held_calls), why or "its gang no longer needs it"))
            workload.held_calls.clear()
