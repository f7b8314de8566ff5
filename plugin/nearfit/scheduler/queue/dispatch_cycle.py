"""The dispatch cycle, which takes workloads from the head of the queue to a reservation.

The dispatcher stores nothing. A new one rebuilds its state from the pods and PodGroups in the cache.
"""

from collections.abc import Callable, Sequence

from nearfit.model import names
from nearfit.model.plan import Plan
from nearfit.scheduler.cache.cluster import BOUND_SECONDS, RESERVED_SECONDS, Cache
from nearfit.scheduler.framework.cycle import Profile
from nearfit.scheduler.framework.pods import GangName, Pod
from nearfit.scheduler.framework.victims import PreemptionRules
from nearfit.scheduler.queue.assignment import Assignment, NoFit, Proposal, check, plan, size
from nearfit.scheduler.queue.bind_marker import unbound_marked
from nearfit.scheduler.queue.effects import Release
from nearfit.scheduler.queue.manager import QueueManager, QueueOptions, QueueStats
from nearfit.scheduler.queue.nominator import Nominator
from nearfit.scheduler.queue.permit import Permit
from nearfit.scheduler.queue.planner_requests import PlannerRequests
from nearfit.scheduler.queue.planners import Planners
from nearfit.scheduler.queue.reconcile import reconcile
from nearfit.scheduler.queue.retry_timer import RetryTimer
from nearfit.scheduler.queue.status_updater import StatusUpdater
from nearfit.scheduler.queue.workload import State, Workload


class Dispatcher:
    def __init__(
        self,
        cache: Cache,
        profile: Profile,
        options: QueueOptions,
        planners: Planners,
        stats: QueueStats,
        rules: Callable[[], PreemptionRules | None] = lambda: None,
    ) -> None:
        self.manager = QueueManager(cache, options, stats)
        self.permit = Permit(self.manager, profile)
        self.planner_requests = PlannerRequests(self.manager, planners)
        self.status_updater = StatusUpdater(self.manager)
        self._cache, self._profile = cache, profile
        self._nominator = Nominator(self.manager, profile, rules)
        self._retry_timer = RetryTimer(cache, self.manager.queue)
        for pod in cache.pods.values():
            self.on_pod(None, pod)

    def run_cycle(self, now: float, most: int = 8) -> bool:
        """Tries at most `most` workloads. Returns True if more are ready to be tried at once."""
        # 1. Reconcile each workload whose pods or PodGroup have changed, or whose deadline has passed.
        self.manager.mark_overdue_dirty(now)
        self.reconcile(now)

        # 2. Requeue the inadmissible workloads, if capacity may have been freed.
        self._retry_timer.requeue_inadmissible(now)

        # 3. Take the heads of the queue in order. Admit each one here, or send it to a planner.
        most = self._take_heads(most)

        # 4. Admit the workloads that planners have answered, and then the heads that waited behind them.
        #    This follows step 3, because a requeued workload may come before an answered one.
        if most >= 0:
            for workload, proposal in self.planner_requests.take_answered():
                self._admit(workload, proposal)
            most = self._take_heads(most)

        # 5. Report why workloads wait, in events and in each PodGroup's status.
        self.status_updater.update()
        return most < 0

    def reconcile(self, now: float) -> None:
        """This must also run before each call to `permit`, so that it decides on current state."""
        manager = self.manager
        manager.now = now
        while manager.has_dirty:
            for key in manager.take_dirty():
                reconcile(manager, key)
                workload = manager.workloads.get(key)
                if workload and workload.gang and workload.state is State.RESERVED:
                    self.permit.advance(workload)

    def _take_heads(self, most: int) -> int:
        """Returns what is left of `most`, which is negative if a head had to be left for the next cycle."""
        manager = self.manager
        while workload := manager.queue.first():
            # A partially bound gang is exempt from both limits, or other pods could take its capacity.
            if not workload.binding.is_partial and (
                len(manager.in_flight) >= manager.options.max_in_flight or (most := most - 1) < 0
            ):
                break
            if self.planner_requests.try_send(workload):
                continue
            if self.planner_requests.has_any_before(workload):
                break
            self._admit(workload, None)
        return most

    def _admit(self, workload: Workload, proposal: Proposal | None) -> None:
        dispatches, rejected = self.manager.stats.dispatches, workload.retries.rejected_nodes

        # a. Check the planner's proposal against the cache, which cannot change until this call returns.
        checked = check(self._profile, self._cache, workload.pods, proposal, rejected) if proposal else None
        if proposal is not None and workload.planner:
            dispatches[workload.planner, "reserved" if checked else "stale" if proposal else "no_room"] += 1

        # b. Without a valid proposal, assign the pods here.
        found = checked or self._assign(workload)
        if not checked:
            dispatches["", "no_room" if isinstance(found, NoFit) else "reserved"] += 1

        # c. Reserve the capacity and release the pods to kube-scheduler, where `Permit` takes over.
        #    If the workload does not fit, nominate nodes for it and mark it inadmissible.
        if isinstance(found, NoFit):
            self._mark_inadmissible(workload, found)
        else:
            self._reserve(workload, found)

    def _assign(self, workload: Workload) -> list[Assignment] | NoFit:
        """Tries the workload's earlier nodes, then any nodes, then its smallest pods for its oldest."""
        workload.retries.expire_rejections(self.manager.now)
        profile, cache, rejected = self._profile, self._cache, workload.retries.rejected_nodes
        earlier = self._earlier_assignments(workload)
        if earlier and (checked := check(profile, cache, workload.pods, earlier, rejected)):
            return checked
        found = plan(profile, cache, workload.pods, rejected)
        if not isinstance(found, NoFit):
            return found
        smallest = sorted(workload.waiting, key=size)[: len(workload.pods)]
        if {pod.uid for pod in smallest} == {pod.uid for pod in workload.pods}:
            return found
        other = plan(profile, cache, smallest, rejected)
        return found if isinstance(other, NoFit) else other

    def _earlier_assignments(self, workload: Workload) -> Proposal:
        cache = self._cache
        held = (cache.reservations.get(pod.uid) or cache.nominations.get(pod.uid) for pod in workload.pods)
        earlier = {
            r.pod.uid: (r.pod.node, Plan.of(r.allocation) if r.allocation else None) for r in held if r
        }
        if workload.gang and workload.binding.is_partial:
            marked = unbound_marked(cache.gangs.of(workload.gang), workload.pods)
            earlier |= {uid: (node, None) for uid, node in marked.items()}
        return earlier

    def _reserve(self, workload: Workload, assignments: Sequence[Assignment]) -> None:
        manager, nodes = self.manager, len({assignment.node for assignment in assignments})
        wait = manager.timeout(workload) if workload.gang else RESERVED_SECONDS
        message = f"capacity is reserved on {nodes} node{'s' * (nodes > 1)}; waiting for kube-scheduler"
        manager.move(workload, State.RESERVED, "Reserved", message, wait)
        manager.select_pods(workload, [assignment.pod for assignment in assignments])
        expires = manager.now + (BOUND_SECONDS if workload.gang else wait)
        for pod, node, allocation in assignments:
            self._cache.reserve(pod, node, allocation, expires)
            manager.shares.add(pod)
            manager.emit(Release(pod))
        manager.stats.on_wait(workload.kind, max(0, manager.now - min(pod.created for pod in workload.pods)))

    def _mark_inadmissible(self, workload: Workload, no_fit: NoFit) -> None:
        manager, (reason, message) = self.manager, no_fit
        if rejected := sorted(set().union(*workload.retries.rejected_nodes.values())):
            message += f"; kube-scheduler has rejected {', '.join(rejected[:3])}"
        if reason != "WaitingForRoom":
            manager.clear_nominations(workload)
        elif self._nominator.preempt(workload):
            reason, message = "Preempting", f"{message}; pods are being evicted to free capacity"
        elif self._nominator.reserve_as_pods_end(workload):
            message += "; capacity is being reserved as running pods end"
        manager.move(workload, State.QUEUED, reason, message)
        manager.queue.mark_inadmissible(workload)

    # The informers call these once the cache has the change.

    def on_pod(self, before: Pod | None, after: Pod | None) -> None:
        for pod in filter(None, (before, after)):
            if pod.gang:
                self.manager.mark_dirty(pod.gang)
            if names.GATE in pod.gates or pod.uid in self.manager.workloads:
                self.manager.mark_dirty(pod.uid)
        if after and after.node:
            self.manager.shares.add(after)
        elif before and not after:
            self.manager.shares.remove([before.uid])

    def on_pod_group(self, gang: GangName) -> None:
        """Ignores a change of status alone, or each status that we write would requeue its gang."""
        workload, group = self.manager.workloads.get(gang), self._cache.gangs.groups.get(gang)
        if workload is None:
            self.manager.mark_status_changed(gang)
        elif not (group and group.has_same_spec(workload.pod_group)):
            self.manager.mark_dirty(gang)

    def on_member_succeeded(self, gang: GangName) -> None:
        self.manager.mark_dirty(gang)

    def resign(self) -> None:
        """Releases every reservation and refuses every held bind call, when another process leads."""
        for key in list(self.manager.workloads):
            self.manager.drop(key)
