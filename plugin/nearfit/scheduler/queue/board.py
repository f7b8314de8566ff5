"""Every unit and its state. What a unit holds follows from that state, so all moves go through here."""

import itertools
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from nearfit.model import names
from nearfit.model.units import WHOLE_PERCENT, PodUid
from nearfit.scheduler.framework.cluster import Cluster
from nearfit.scheduler.framework.pods import Pod
from nearfit.scheduler.queue.effects import Effect, Refuse, Tell
from nearfit.scheduler.queue.queue import Place, Queue
from nearfit.scheduler.queue.units import NEXT, Key, State, Unit

# kube-scheduler may back off for 4 s, and gives up on a bind call after 150.
SHORTEST_TIMEOUT, LONGEST_TIMEOUT = 5, 120
_IN_LINE, _HOLDING = (State.QUEUED, State.DISPATCHED), (State.RESERVED, State.BINDING)
_IDLE = (State.PENDING, State.QUEUED, State.RUNNING)
_MOST_TOLD = 16


@dataclass(frozen=True, slots=True)
class Options:
    schedulers: Collection[str] = ("nearfit",)
    fifo: bool = False
    patience: float = 30
    """How long a unit waits before room is kept for it."""
    gang_timeout: float = 30
    window: int = 64
    """How many units may be on their way at once. The rest keep their order."""


@dataclass
class Counts:
    dispatches: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By planner and result."""
    victims: int = 0
    failures: Counter[str] = field(default_factory=Counter)
    on_wait: Callable[[str, float], object] = lambda kind, seconds: None
    """Is called with the seconds from a workload's creation to its reservation."""


class Board:
    def __init__(self, cluster: Cluster, options: Options, counts: Counts) -> None:
        self.counts = counts
        self.cluster, self.options, self.now = cluster, options, 0.0
        self.units: dict[Key, Unit] = {}
        self.queue = Queue[Unit]()
        self.effects: list[Effect] = []
        self.dirty: dict[Key, None] = {}
        """Those whose pods or PodGroups have changed."""
        self.changed: set[Key] = set()
        """Those whose owners may have something to learn."""
        self.timed: set[Unit] = set()
        self.under_way: set[Unit] = set()
        self.kept_for: Unit | None = None
        self._numbers = itertools.count()
        self._shares: dict[PodUid, tuple[str, int]] = {}
        self._gpu_size, self._sized_at = 1, -1

    def unit(self, key: Key) -> Unit:
        return self.units.get(key) or self.units.setdefault(key, Unit(key, next(self._numbers)))

    def timeout(self, unit: Unit) -> float:
        group = unit.gang and self.cluster.gangs.groups.get(unit.gang)
        wanted = group.timeout if group and group.timeout else self.options.gang_timeout
        return min(max(wanted, SHORTEST_TIMEOUT), LONGEST_TIMEOUT)

    def move(self, unit: Unit, state: State, reason: str = "", message: str = "", wait: float = 0) -> None:
        assert state in NEXT[unit.state], (unit.state, state)
        if unit.state is State.QUEUED:
            self.queue.remove(unit)
        if unit.state in _IN_LINE and state not in _IN_LINE:
            self.stop_keeping(unit)
        if unit.state is State.DISPATCHED and state is not State.DISPATCHED:
            self._discount(unit)
        if unit.state in _HOLDING and state not in _HOLDING:
            self._let_go(unit, message)
        unit.state, unit.deadline = state, self.now + wait
        if state is State.QUEUED:
            self._enqueue(unit)
        (self.timed.discard if state in _IDLE and unit.cut_at is None else self.timed.add)(unit)
        (self.under_way.add if state in (State.DISPATCHED, State.RESERVED) else self.under_way.discard)(unit)
        self.say(unit, reason, message)

    def drop(self, key: Key) -> None:
        if unit := self.units.pop(key, None):
            unit.cut_at = None
            if unit.state is State.BINDING:
                unit.handed_over.update(pod.uid for pod in unit.pods)
            self.move(unit, State.PENDING, message="its gang has been given up")

    def say(self, unit: Unit, reason: str, message: str) -> None:
        unit.reason, unit.message = reason, message
        self.changed.add(unit.key)

    def tell(self, unit: Unit, reason: str, message: str, *, warning: bool = True) -> None:
        group = unit.gang and self.cluster.gangs.groups.get(unit.gang)
        pods = [pod for pod in unit.waiting[:_MOST_TOLD] if pod.uid in self.cluster.pods]
        self.effects.append(Tell(pods, unit.gang, group.uid if group else "", reason, message, warning))

    def stop_keeping(self, unit: Unit) -> None:
        self.kept_for = None if self.kept_for is unit else self.kept_for
        for pod in unit.pods:
            self.cluster.nominate(pod.uid, None)

    def count(self, pod: Pod) -> None:
        """Towards its namespace's share, in thousandths of the largest GPU."""
        if pod.limits and pod.uid not in self._shares and not self.options.fifo:
            if self._gpu_size <= 1 or self._sized_at != len(self.cluster.nodes):
                self._gpu_size, self._sized_at = int(self.cluster.table.unit.max()), len(self.cluster.nodes)
            sliced = max(
                pod.total(names.GPU_MEMORY) / self._gpu_size, pod.total(names.GPU_PERCENT) / WHOLE_PERCENT
            )
            share = self._shares[pod.uid] = pod.namespace, round(1000 * (sliced + pod.whole_gpus))
            self.queue.add_share(*share)

    def discount(self, uid: PodUid) -> None:
        if share := self._shares.pop(uid, None):
            self.queue.add_share(share[0], -share[1])

    def _enqueue(self, unit: Unit) -> None:
        first = unit.pods[0]
        # A gang that is partly bound goes before all others.
        rank = -(2**32) if unit.cut_at is not None else 0 if self.options.fifo else -unit.priority
        shape = unit.key if unit.gang or first.uid in self.cluster.nominations else first.shape
        unit.place = Place(rank, first.created, unit.number)
        self.queue.add(unit, unit.place, first.namespace, shape)

    def _discount(self, unit: Unit) -> list[PodUid]:
        unbound = (pod.uid for pod in unit.pods if not self.cluster.pods.get(pod.uid, pod).node)
        for uid in (ours := [uid for uid in unbound if uid not in unit.handed_over]):
            self.discount(uid)
        return ours

    def _let_go(self, unit: Unit, why: str) -> None:
        for uid in self._discount(unit):
            self.cluster.release(uid)
        if unit.arrived:
            self.effects.append(Refuse(sorted(unit.arrived), why or "its gang no longer needs it"))
            unit.arrived.clear()
