"""From the head of the queue to a reservation, or to a reason for waiting."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from nearfit.model.plan import Plan
from nearfit.scheduler.framework.cluster import BOUND_SECONDS, RESERVED_SECONDS
from nearfit.scheduler.framework.framework import Profile
from nearfit.scheduler.queue.board import Board
from nearfit.scheduler.queue.effects import Assign, Release
from nearfit.scheduler.queue.placing import NoRoom, Proposal, Spot, check, plan, size
from nearfit.scheduler.queue.planners import Planners
from nearfit.scheduler.queue.room import Room
from nearfit.scheduler.queue.units import State, Unit
from nearfit.scheduler.queue.witnesses import left_behind

ANSWER_SECONDS = 5
# A plan must fit in an annotation.
LARGEST_SENT = 256


@dataclass(slots=True)
class _Ticket:
    id: str
    unit: Unit
    resent: int = 0
    answer: Proposal | None = None


@dataclass
class Dispatching:
    board: Board
    profile: Profile
    planners: Planners
    room: Room
    _tickets: dict[Unit, _Ticket] = field(default_factory=dict)
    """In the queue's order, in which they are also settled."""

    def dispatch(self, unit: Unit) -> bool:
        """False if it must wait for the answers to those before it."""
        # One that was turned down before most likely will be again, which is not worth two writes.
        is_fresh = not unit.reason and unit.cut_at is None and len(unit.pods) <= LARGEST_SENT
        is_behind = any(other.place < unit.place for other in self._tickets)
        if not (is_fresh and (is_behind or not self._tickets) and self._send(_Ticket("", unit))):
            if is_behind:
                return False
            self._settle(unit, None)
        return True

    def answer(self, ticket: str, proposal: Proposal) -> None:
        for sent in self._tickets.values():
            sent.answer = proposal if sent.id == ticket else sent.answer

    def follow_up(self) -> None:
        board, live, is_first = self.board, self.planners.live(self.board.now), True
        for unit, ticket in list(self._tickets.items()):
            if unit.state is not State.DISPATCHED:
                del self._tickets[unit]
                continue
            if ticket.answer is None and (unit.planner not in live or board.now >= unit.deadline):
                self.board.counts.dispatches[unit.planner, "lost"] += 1
                self.planners.doubt(unit.planner)
                if ticket.resent or not self._send(_Ticket("", unit, resent=1)):
                    unit.planner, ticket.answer = "", {}
            if is_first := is_first and ticket.answer is not None:
                del self._tickets[unit]
                self._settle(unit, ticket.answer)

    def _send(self, ticket: _Ticket) -> bool:
        board, unit = self.board, ticket.unit
        busy = (other.planner for other, sent in self._tickets.items() if sent.answer is None)
        if not (planner := self.planners.choose(board.now, busy, unit.planner)):
            return False
        ticket.id, unit.planner, self._tickets[unit] = f"{board.now:.6f}-{unit.number}", planner, ticket
        board.move(unit, State.DISPATCHED, "Planning", f"the planner {planner} has it", ANSWER_SECONDS)
        for pod in unit.pods:
            board.count(pod)
        board.effects.append(Assign(planner, ticket.id, unit.pods))
        return True

    def _settle(self, unit: Unit, proposal: Proposal | None) -> None:
        """A stale plan costs a retry here, where the books cannot change meanwhile."""
        cluster, counts = self.board.cluster, self.board.counts.dispatches
        spots = check(self.profile, cluster, unit.pods, proposal, unit.shunned) if proposal else None
        if proposal is not None and unit.planner:
            counts[unit.planner, "reserved" if spots else "stale" if proposal else "no_room"] += 1
        if not (found := spots):
            outcome = self._plan(unit)
            counts["", "no_room" if isinstance(outcome, NoRoom) else "reserved"] += 1
            if isinstance(outcome, NoRoom):
                return self._block(unit, outcome)
            found = outcome
        return self._reserve(unit, found)

    def _plan(self, unit: Unit) -> list[Spot] | NoRoom:
        cluster = self.board.cluster
        if self.board.now >= unit.shunned_until:
            unit.shunned = {}
        promises = (
            cluster.reservations.get(pod.uid) or cluster.nominations.get(pod.uid) for pod in unit.pods
        )
        earlier = {
            p.pod.uid: (p.pod.node, Plan.of(p.allocation) if p.allocation else None) for p in promises if p
        }
        if unit.gang and unit.cut_at is not None:
            meant = left_behind(cluster.gangs.of(unit.gang), unit.pods)
            earlier |= {uid: (node, None) for uid, node in meant.items()}
        if earlier and (spots := check(self.profile, cluster, unit.pods, earlier, unit.shunned)):
            return spots
        found = plan(self.profile, cluster, unit.pods, unit.shunned)
        smallest = (
            sorted(unit.waiting, key=size)[: len(unit.pods)] if isinstance(found, NoRoom) else unit.pods
        )
        if {pod.uid for pod in smallest} != {pod.uid for pod in unit.pods}:
            other = plan(self.profile, cluster, smallest, unit.shunned)
            return found if isinstance(other, NoRoom) else other
        return found

    def _reserve(self, unit: Unit, spots: Sequence[Spot]) -> None:
        board, nodes = self.board, len({spot.node for spot in spots})
        wait = board.timeout(unit) if unit.gang else RESERVED_SECONDS
        message = f"it has room on {nodes} node{'s' * (nodes > 1)}, and waits for kube-scheduler"
        board.move(unit, State.RESERVED, "Reserved", message, wait)
        unit.pods = [spot.pod for spot in spots]
        for pod, node, allocation in spots:
            board.cluster.reserve(pod, node, allocation, board.now + (BOUND_SECONDS if unit.gang else wait))
            board.count(pod)
            board.effects.append(Release(pod))
        waited = max(0, board.now - min(pod.created for pod in unit.pods))
        self.board.counts.on_wait("gang" if unit.gang else "pod", waited)

    def _block(self, unit: Unit, no_room: NoRoom) -> None:
        board, (reason, message) = self.board, no_room
        if shunned := sorted(set().union(*unit.shunned.values())):
            message += f"; kube-scheduler has turned down {', '.join(shunned[:3])}"
        if reason == "WaitingForRoom":
            if self.room.preempts(unit):
                reason, message = "Preempting", f"{message}; pods are ending to make room for it"
            elif self.room.keeps(unit):
                message += "; room is being kept for it"
        else:
            board.stop_keeping(unit)
        board.move(unit, State.QUEUED, reason, message)
        board.queue.park(unit)
