"""From the head of the queue to a reservation, or to a reason for waiting."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from nearfit.model.plan import Plan
from nearfit.scheduler.cache.cluster import BOUND_SECONDS, RESERVED_SECONDS
from nearfit.scheduler.framework.cycle import Profile
from nearfit.scheduler.queue.assignment import Assignment, NoFit, Proposal, check, plan, size
from nearfit.scheduler.queue.bind_marker import unbound_marked
from nearfit.scheduler.queue.effects import Release, RequestPlan
from nearfit.scheduler.queue.manager import QueueManager
from nearfit.scheduler.queue.nominator import Nominator
from nearfit.scheduler.queue.planners import Planners
from nearfit.scheduler.queue.workload import State, Workload

ANSWER_SECONDS = 5
# A plan must fit in an annotation.
LARGEST_SENT = 256


@dataclass(slots=True)
class _Ticket:
    id: str
    workload: Workload
    resent: int = 0
    answer: Proposal | None = None


@dataclass
class Dispatching:
    manager: QueueManager
    profile: Profile
    planners: Planners
    nominator: Nominator
    _tickets: dict[Workload, _Ticket] = field(default_factory=dict)
    """In the queue's order, in which they are also settled."""

    def dispatch(self, workload: Workload) -> bool:
        """False if it must wait for the answers to those before it."""
        # One that was turned down before most likely will be again, which is not worth two writes.
        is_fresh = (
            not workload.reason
            and workload.partially_bound_since is None
            and len(workload.pods) <= LARGEST_SENT
        )
        is_behind = any(other.position < workload.position for other in self._tickets)
        if not (is_fresh and (is_behind or not self._tickets) and self._send(_Ticket("", workload))):
            if is_behind:
                return False
            self._settle(workload, None)
        return True

    def answer(self, ticket: str, proposal: Proposal) -> None:
        for sent in self._tickets.values():
            sent.answer = proposal if sent.id == ticket else sent.answer

    def follow_up(self) -> None:
        manager, live, is_first = self.manager, self.planners.live(self.manager.now), True
        for workload, ticket in list(self._tickets.items()):
            if workload.state is not State.DISPATCHED:
                del self._tickets[workload]
                continue
            if ticket.answer is None and (workload.planner not in live or manager.now >= workload.deadline):
                self.manager.stats.dispatches[workload.planner, "lost"] += 1
                self.planners.suspend(workload.planner)
                if ticket.resent or not self._send(_Ticket("", workload, resent=1)):
                    workload.planner, ticket.answer = "", {}
            if is_first := is_first and ticket.answer is not None:
                del self._tickets[workload]
                self._settle(workload, ticket.answer)

    def _send(self, ticket: _Ticket) -> bool:
        manager, workload = self.manager, ticket.workload
        busy = (other.planner for other, sent in self._tickets.items() if sent.answer is None)
        if not (planner := self.planners.choose(manager.now, busy, workload.planner)):
            return False
        ticket.id, workload.planner, self._tickets[workload] = (
            f"{manager.now:.6f}-{workload.number}",
            planner,
            ticket,
        )
        manager.move(workload, State.DISPATCHED, "Planning", f"the planner {planner} has it", ANSWER_SECONDS)
        for pod in workload.pods:
            manager.count(pod)
        manager.effects.append(RequestPlan(planner, ticket.id, workload.pods))
        return True

    def _settle(self, workload: Workload, proposal: Proposal | None) -> None:
        """A stale plan costs a retry here, where the books cannot change meanwhile."""
        cache, stats = self.manager.cache, self.manager.stats.dispatches
        assignments = (
            check(self.profile, cache, workload.pods, proposal, workload.rejected_nodes) if proposal else None
        )
        if proposal is not None and workload.planner:
            stats[workload.planner, "reserved" if assignments else "stale" if proposal else "no_room"] += 1
        if not (found := assignments):
            outcome = self._plan(workload)
            stats["", "no_room" if isinstance(outcome, NoFit) else "reserved"] += 1
            if isinstance(outcome, NoFit):
                return self._block(workload, outcome)
            found = outcome
        return self._reserve(workload, found)

    def _plan(self, workload: Workload) -> list[Assignment] | NoFit:
        cache = self.manager.cache
        if self.manager.now >= workload.rejected_until:
            workload.rejected_nodes = {}
        reservations = (
            cache.reservations.get(pod.uid) or cache.nominations.get(pod.uid) for pod in workload.pods
        )
        earlier = {
            p.pod.uid: (p.pod.node, Plan.of(p.allocation) if p.allocation else None)
            for p in reservations
            if p
        }
        if workload.gang and workload.partially_bound_since is not None:
            intended = unbound_marked(cache.gangs.of(workload.gang), workload.pods)
            earlier |= {uid: (node, None) for uid, node in intended.items()}
        if earlier and (
            assignments := check(self.profile, cache, workload.pods, earlier, workload.rejected_nodes)
        ):
            return assignments
        found = plan(self.profile, cache, workload.pods, workload.rejected_nodes)
        smallest = (
            sorted(workload.waiting, key=size)[: len(workload.pods)]
            if isinstance(found, NoFit)
            else workload.pods
        )
        if {pod.uid for pod in smallest} != {pod.uid for pod in workload.pods}:
            other = plan(self.profile, cache, smallest, workload.rejected_nodes)
            return found if isinstance(other, NoFit) else other
        return found

    def _reserve(self, workload: Workload, assignments: Sequence[Assignment]) -> None:
        manager, nodes = self.manager, len({assignment.node for assignment in assignments})
        wait = manager.timeout(workload) if workload.gang else RESERVED_SECONDS
        message = f"it has room on {nodes} node{'s' * (nodes > 1)}, and waits for kube-scheduler"
        manager.move(workload, State.RESERVED, "Reserved", message, wait)
        workload.pods = [assignment.pod for assignment in assignments]
        for pod, node, allocation in assignments:
            manager.cache.reserve(
                pod, node, allocation, manager.now + (BOUND_SECONDS if workload.gang else wait)
            )
            manager.count(pod)
            manager.effects.append(Release(pod))
        waited = max(0, manager.now - min(pod.created for pod in workload.pods))
        self.manager.stats.on_wait("gang" if workload.gang else "pod", waited)

    def _block(self, workload: Workload, no_fit: NoFit) -> None:
        manager, (reason, message) = self.manager, no_fit
        if rejected_nodes := sorted(set().union(*workload.rejected_nodes.values())):
            message += f"; kube-scheduler has turned down {', '.join(rejected_nodes[:3])}"
        if reason == "WaitingForRoom":
            if self.nominator.preempts(workload):
                reason, message = "Preempting", f"{message}; pods are ending to make room for it"
            elif self.nominator.keeps(workload):
                message += "; room is being kept for it"
        else:
            manager.clear_nominations(workload)
        manager.move(workload, State.QUEUED, reason, message)
        manager.queue.mark_inadmissible(workload)
