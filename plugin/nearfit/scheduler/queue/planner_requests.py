"""The workloads that remote planners are working on. Their answers are used in the queue's order."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from nearfit.scheduler.queue.assignment import Proposal
from nearfit.scheduler.queue.effects import RequestPlan
from nearfit.scheduler.queue.manager import QueueManager
from nearfit.scheduler.queue.planners import Planners
from nearfit.scheduler.queue.workload import State, Workload

ANSWER_SECONDS = 5
# A plan must fit in an annotation.
LARGEST_SENT = 256


@dataclass(slots=True)
class _Request:
    ticket: str
    is_resent: bool
    answer: Proposal | None = None


@dataclass
class PlannerRequests:
    manager: QueueManager
    planners: Planners
    _requests: dict[Workload, _Request] = field(default_factory=dict)
    """These are in the queue's order."""

    def has_any_before(self, workload: Workload) -> bool:
        return any(other.position < workload.position for other in self._requests)

    def try_send(self, workload: Workload) -> bool:
        """Returns False if the dispatcher should assign the workload itself."""
        # A workload that did not fit before will most likely fail again, which is not worth two writes.
        if workload.reason or workload.binding.is_partial or len(workload.pods) > LARGEST_SENT:
            return False
        keeps_order = not self._requests or self.has_any_before(workload)
        return keeps_order and self._send(workload, is_resent=False)

    def on_answer(self, ticket: str, proposal: Proposal) -> None:
        for request in self._requests.values():
            if request.ticket == ticket:
                request.answer = proposal

    def take_answered(self) -> Iterator[tuple[Workload, Proposal | None]]:
        """Yields the answers up to the first that is missing. A request that is lost is sent once more."""
        now, is_next = self.manager.now, True
        live = self.planners.live(now)
        for workload, request in list(self._requests.items()):
            if workload.state is not State.DISPATCHED:
                del self._requests[workload]
                continue
            if request.answer is None and (workload.planner not in live or now >= workload.deadline):
                self.manager.stats.dispatches[workload.planner, "lost"] += 1
                self.planners.suspend(workload.planner)
                if request.is_resent or not self._send(workload, is_resent=True):
                    workload.planner, request.answer = "", {}
            if is_next := is_next and request.answer is not None:
                del self._requests[workload]
                yield workload, request.answer

    def _send(self, workload: Workload, *, is_resent: bool) -> bool:
        manager = self.manager
        busy = (other.planner for other, request in self._requests.items() if request.answer is None)
        if not (planner := self.planners.choose(manager.now, busy, workload.planner)):
            return False
        ticket = f"{manager.now:.6f}-{workload.number}"
        workload.planner, self._requests[workload] = planner, _Request(ticket, is_resent)
        manager.move(
            workload,
            State.DISPATCHED,
            "Planning",
            f"the planner {planner} is working out a placement",
            ANSWER_SECONDS,
        )
        for pod in workload.pods:
            manager.shares.add(pod)
        manager.emit(RequestPlan(planner, ticket, workload.pods))
        return True
