"""The dispatcher's parts, in the order in which they act. A new one finds again all that it needs."""

from collections.abc import Callable

from nearfit.model import names
from nearfit.scheduler.framework.cluster import Cluster
from nearfit.scheduler.framework.framework import Profile
from nearfit.scheduler.framework.pods import Pod
from nearfit.scheduler.framework.victims import Rules
from nearfit.scheduler.queue import roster
from nearfit.scheduler.queue.barrier import Barrier
from nearfit.scheduler.queue.board import Board, Counts, Options
from nearfit.scheduler.queue.dispatching import Dispatching
from nearfit.scheduler.queue.effects import Effect
from nearfit.scheduler.queue.planners import Planners
from nearfit.scheduler.queue.room import Room
from nearfit.scheduler.queue.teller import Teller
from nearfit.scheduler.queue.units import State

# Budgets and patience change with no change of room.
_LOOK_AGAIN_SECONDS = 2
# With many kinds of unit waiting, the later ones would never be reached if each opening started over.
_FEW_LANES, _FIRST_LANES, _SECONDS_PER_LANE = 4, 50, 0.005


class Dispatcher:
    def __init__(
        self,
        cluster: Cluster,
        profile: Profile,
        options: Options,
        planners: Planners,
        counts: Counts,
        rules: Callable[[], Rules | None] = lambda: None,
    ) -> None:
        self.board = Board(cluster, options, counts)
        self.dispatching = Dispatching(self.board, profile, planners, Room(self.board, profile, rules))
        self.barrier = Barrier(self.board, profile)
        self.teller = Teller(self.board)
        self._openings = cluster.openings
        self._unparked = self._first_at = self._all_at = self._told = 0.0
        for pod in cluster.pods.values():
            self.note(None, pod)

    def note(self, before: Pod | None, after: Pod | None) -> None:
        """For each change to a pod, once the cluster has it."""
        for pod in filter(None, (before, after)):
            if pod.gang:
                self.board.dirty[pod.gang] = None
            if names.GATE in pod.gates or pod.uid in self.board.units:
                self.board.dirty[pod.uid] = None
        if after and after.node:
            self.board.count(after)
        elif before and not after:
            self.board.discount(before.uid)

    def catch_up(self, now: float) -> None:
        """Before any question is put to the barrier."""
        board = self.board
        board.now = now
        while board.dirty:
            dirty, board.dirty = board.dirty, {}
            for key in dirty:
                roster.review(board, key)
                if (unit := board.units.get(key)) and unit.gang and unit.state is State.RESERVED:
                    self.barrier.go_on(unit)

    def step(self, now: float, most: int = 8) -> bool:
        """True if there is more to do at once."""
        board = self.board
        due = (unit for unit in board.timed if now >= unit.deadline and unit.state is not State.DISPATCHED)
        board.dirty |= dict.fromkeys(unit.key for unit in sorted(due, key=lambda unit: unit.number))
        self.catch_up(now)
        self._unpark(now)
        # Twice, since one that was parked may be ahead of those that planners have answered.
        most = self._dispatch(most)
        if most >= 0:
            self.dispatching.follow_up()
            most = self._dispatch(most)
        if now - self._told >= 1:
            self._told = now
            self.teller.tell()
        return most < 0

    def _dispatch(self, most: int) -> int:
        board = self.board
        while unit := board.queue.first():
            if unit.cut_at is None and (
                len(board.under_way) >= board.options.window or (most := most - 1) < 0
            ):
                break
            if not self.dispatching.dispatch(unit):
                break
        return most

    def _unpark(self, now: float) -> None:
        cluster, queue = self.board.cluster, self.board.queue
        has_changed = cluster.openings != self._openings or now - self._unparked >= _LOOK_AGAIN_SECONDS
        if has_changed and now >= self._first_at:
            self._openings, self._unparked, lanes = cluster.openings, now, queue.parked_lanes
            self._first_at = now + max(0, min(lanes, _FIRST_LANES) - _FEW_LANES) * _SECONDS_PER_LANE
            queue.unpark(None if now >= self._all_at else _FIRST_LANES)
            if now >= self._all_at:
                self._all_at = now + max(0, lanes - _FIRST_LANES) * 2 * _SECONDS_PER_LANE

    def take_effects(self) -> list[Effect]:
        effects, self.board.effects = self.board.effects, []
        return effects

    def resign(self) -> None:
        for key in list(self.board.units):
            self.board.drop(key)
