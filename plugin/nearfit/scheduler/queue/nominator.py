"""Nominates nodes for a workload that does not fit, by preempting or by waiting for the pods there to end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nearfit.scheduler.cache.cluster import NOMINATED_SECONDS, Reservation
from nearfit.scheduler.framework.cycle import Profile
from nearfit.scheduler.framework.preemption import SETTLING_SECONDS
from nearfit.scheduler.framework.victims import PreemptionRules
from nearfit.scheduler.queue.assignment import Assignment
from nearfit.scheduler.queue.effects import Evict
from nearfit.scheduler.queue.manager import QueueManager
from nearfit.scheduler.queue.preemption_plan import PreemptionPlan, plan_preemption
from nearfit.scheduler.queue.workload import Workload

_PLAN_AGAIN_SECONDS = 60
# The limit doubles with each stall, so a workload eventually outwaits any pod that ends at all.
_FIRST_STALL_SECONDS = 300


@dataclass
class Nominator:
    manager: QueueManager
    profile: Profile
    rules: Callable[[], PreemptionRules | None]
    """This returns None if preemption is off."""

    def preempt(self, workload: Workload) -> bool:
        manager, cache = self.manager, self.manager.cache
        if manager.reserved_for is not workload and workload.pods[0].uid in cache.nominations:
            if manager.now < workload.retries.preempted_at + SETTLING_SECONDS or cache.is_being_freed(
                *workload.pods
            ):
                cache.renew_nominations(workload.pods, manager.now)
                return True
            manager.clear_nominations(workload)
        rules = self.rules() if manager.now >= workload.retries.may_preempt_at else None
        if not rules or not (
            found := plan_preemption(
                self.profile, cache, workload.pods, workload.retries.rejected_nodes, rules
            )
        ):
            return False
        manager.clear_nominations(workload)
        self._nominate(found.assignments, without_eviction=False)
        if found.victims:
            workload.retries.note_preemption(manager.now)
            manager.stats.victims += len(found.victims)
            manager.emit(Evict.for_preemptor(workload.pods[0], found.victims, cache.gangs))
        return True

    def reserve_as_pods_end(self, workload: Workload) -> bool:
        """Only one workload reserves at a time, so two can never each hold a part of what both need."""
        manager, other = self.manager, self.manager.reserved_for
        has_waited = manager.now - max(pod.created for pod in workload.pods) >= manager.options.reserve_after
        outranks = other is not None and not manager.options.fifo and other.priority < workload.priority
        if (
            has_waited
            and (other in (None, workload) or outranks)
            and manager.now >= workload.capacity_wait.planned_at + _PLAN_AGAIN_SECONDS
        ):
            workload.capacity_wait.planned_at, found = manager.now, self._nearest(workload)
            if other and (found or other is workload):
                manager.clear_nominations(other)
            if found:
                self._nominate(found.assignments, without_eviction=True)
                manager.reserved_for = workload
        return manager.reserved_for is workload

    def _nearest(self, workload: Workload) -> PreemptionPlan | None:
        """Finds the capacity that is closest to being free.

        If none of the awaited pods ends in time, other workloads get a turn, and this one then tries other
        nodes.
        """
        manager, wait = self.manager, workload.capacity_wait
        avoided = {
            pod.shape: wait.stalled_on | workload.retries.rejected_nodes.get(pod.shape, set())
            for pod in workload.pods
        }
        rules = PreemptionRules(manager.now, only_waits=True)
        found = plan_preemption(self.profile, manager.cache, workload.pods, avoided, rules)
        if not found and wait.stalled_on:
            wait.stalled_on = set()
            found = plan_preemption(
                self.profile, manager.cache, workload.pods, workload.retries.rejected_nodes, rules
            )
        awaited = {pod.uid for pod in found.victims} if found else set()
        if awaited != wait.awaited:
            wait.awaited, wait.since = awaited, manager.now
        elif found and manager.now - wait.since >= _FIRST_STALL_SECONDS * 2**wait.stalls:
            wait.stalled_on |= {pod.node for pod in found.victims}
            wait.awaited, wait.stalls = set(), wait.stalls + 1
            return None
        return found

    def _nominate(self, assignments: Sequence[Assignment], *, without_eviction: bool) -> None:
        for pod, node, allocation in assignments:
            reservation = Reservation(
                pod.planned(node, allocation),
                allocation,
                self.manager.now + NOMINATED_SECONDS,
                without_eviction,
            )
            self.manager.cache.nominations[pod.uid] = reservation
