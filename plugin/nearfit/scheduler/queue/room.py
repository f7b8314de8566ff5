"""Getting room for a unit that does not fit: by preempting, or by keeping it as the pods there end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nearfit.scheduler.framework.cluster import NOMINATED_SECONDS, Promise
from nearfit.scheduler.framework.framework import Profile
from nearfit.scheduler.framework.preemption import SETTLING_SECONDS
from nearfit.scheduler.framework.victims import Rules
from nearfit.scheduler.queue.board import Board
from nearfit.scheduler.queue.clearing import Clearing, clear
from nearfit.scheduler.queue.effects import End
from nearfit.scheduler.queue.placing import Spot
from nearfit.scheduler.queue.units import Unit

_KEEP_AGAIN_SECONDS = 60
# It doubles, so that in the end a unit outwaits any pod that ends at all.
_FIRST_STALL_SECONDS = 300


@dataclass
class Room:
    board: Board
    profile: Profile
    rules: Callable[[], Rules | None]
    """None turns preemption off."""

    def preempts(self, unit: Unit) -> bool:
        board, cluster = self.board, self.board.cluster
        if board.kept_for is not unit and unit.pods[0].uid in cluster.nominations:
            if board.now < unit.preempted + SETTLING_SECONDS or cluster.is_being_freed(*unit.pods):
                cluster.renew_nominations(unit.pods, board.now)
                return True
            board.stop_keeping(unit)
        rules = self.rules() if board.now >= unit.may_preempt_at else None
        if not rules or not (found := clear(self.profile, cluster, unit.pods, unit.shunned, rules)):
            return False
        board.stop_keeping(unit)
        self._nominate(found.spots, is_patient=False)
        if found.victims:
            unit.preempted = board.now
            board.counts.victims += len(found.victims)
            board.effects.append(End.for_preemptor(unit.pods[0], found.victims, cluster.gangs))
        return True

    def keeps(self, unit: Unit) -> bool:
        """For one unit at a time, so that two can never each keep a part of what both need."""
        board, other = self.board, self.board.kept_for
        has_waited = board.now - max(pod.created for pod in unit.pods) >= board.options.patience
        outranks = other is not None and not board.options.fifo and other.priority < unit.priority
        if (
            has_waited
            and (other in (None, unit) or outranks)
            and board.now >= unit.kept + _KEEP_AGAIN_SECONDS
        ):
            unit.kept, found = board.now, self._nearest(unit)
            if other and (found or other is unit):
                board.stop_keeping(other)
            if found:
                self._nominate(found.spots, is_patient=True)
                board.kept_for = unit
        return board.kept_for is unit

    def _nearest(self, unit: Unit) -> Clearing | None:
        """If none of the pods that it waits for ends, it gives others a turn, and then tries other nodes."""
        board, wait = self.board, unit.wait
        avoided = {pod.shape: wait.stalled_on | unit.shunned.get(pod.shape, set()) for pod in unit.pods}
        rules = Rules(board.now, only_waits=True)
        found = clear(self.profile, board.cluster, unit.pods, avoided, rules)
        if not found and wait.stalled_on:
            wait.stalled_on = set()
            found = clear(self.profile, board.cluster, unit.pods, unit.shunned, rules)
        awaited = {pod.uid for pod in found.victims} if found else set()
        if awaited != wait.awaited:
            wait.awaited, wait.since = awaited, board.now
        elif found and board.now - wait.since >= _FIRST_STALL_SECONDS * 2**wait.stalls:
            wait.stalled_on |= {pod.node for pod in found.victims}
            wait.awaited, wait.stalls = set(), wait.stalls + 1
            return None
        return found

    def _nominate(self, spots: Sequence[Spot], *, is_patient: bool) -> None:
        for pod, node, allocation in spots:
            promise = Promise(
                pod.planned(node, allocation), allocation, self.board.now + NOMINATED_SECONDS, is_patient
            )
            self.board.cluster.nominations[pod.uid] = promise
