"""Takes a released workload through kube-scheduler. A gang's bind calls are held until all have arrived."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from nearfit.model.errors import NearfitError, quote
from nearfit.model.units import PodUid
from nearfit.scheduler.cache.cluster import BOUND_SECONDS, RESERVED_SECONDS
from nearfit.scheduler.framework.cycle import Profile, SchedulingCycle
from nearfit.scheduler.framework.pods import GangName, Pod
from nearfit.scheduler.queue.bind_marker import bind_effect
from nearfit.scheduler.queue.manager import QueueManager
from nearfit.scheduler.queue.workload import State, Workload


class Verdict(NamedTuple):
    node: str = ""
    refusal: str = ""


@dataclass
class Permit:
    manager: QueueManager
    profile: Profile

    def waits_for_gang(self, pod: Pod) -> bool:
        """Whether the pod can be bound only together with its gang."""
        is_ours = pod.scheduler in self.manager.options.schedulers
        return is_ours and self.manager.cache.gangs.waits_for_gang(pod)

    def filter(self, pod: Pod, offered: Collection[str]) -> Verdict | None:
        """Returns None for a pod that the extender should place by itself."""
        manager = self.manager
        if pod.gang and self.waits_for_gang(pod):
            workload = manager.workloads.get(pod.gang)
            if workload and workload.state is State.RESERVED and self._is_awaited(workload, pod.uid):
                return self._filter_member(workload, pod, offered)
            return Verdict(refusal=self.reason(pod.gang))
        if (workload := manager.workloads.get(pod.uid)) and workload.state is State.RESERVED:
            workload.binding.assume([pod.uid])
            manager.move(workload, State.BINDING, wait=RESERVED_SECONDS)
            planned = manager.cache.confirm(pod.uid, manager.now + RESERVED_SECONDS)
            if planned and planned.node in offered and pod.limits and not pod.has_preferences:
                return Verdict(planned.node)
        return None

    def reason(self, gang: GangName) -> str:
        workload = self.manager.workloads.get(gang)
        return f"the pod waits for its gang {quote(gang.name)}" + (
            f": {workload.message}" if workload and workload.message else ""
        )

    def _is_awaited(self, workload: Workload, uid: PodUid) -> bool:
        return (
            uid in self.manager.cache.reservations
            and uid not in workload.binding.assumed
            and any(p.uid == uid for p in workload.pods)
        )

    def _filter_member(self, workload: Workload, pod: Pod, offered: Collection[str]) -> Verdict:
        cache, expires = self.manager.cache, self.manager.now + BOUND_SECONDS
        workload.binding.stop_holding([pod.uid])
        intended = cache.reservations[pod.uid].pod.node
        if intended in offered and cache.confirm(pod.uid, expires):
            return Verdict(intended)
        cache.release(pod.uid)
        with cache.snapshot_for(pod) as table:
            cycle, choice = SchedulingCycle(self.profile, pod, table, cache.histogram), None
            if not cycle.status.failed:
                feasible = cycle.filter(table.named(offered))
                beside = table.named(self._nodes(workload))
                choice = cycle.choice(feasible & beside) or cycle.choice(feasible)
        if choice:
            cache.reserve(pod, node := table.info(choice.column).node.name, choice.allocation, expires)
            return Verdict(node)
        if intended not in offered:
            workload.retries.reject(pod, intended)
        self._fail(
            workload,
            "MemberRefused",
            f"{pod.name} cannot use its reserved node {intended}, and fits no other",
        )
        return Verdict(refusal=workload.message)

    def _nodes(self, workload: Workload) -> set[str]:
        reservations = self.manager.cache.reservations
        return {reservations[pod.uid].pod.node for pod in workload.pods if pod.uid in reservations}

    def hold_bind_call(self, pod: Pod, node: str) -> None:
        """Holds a member's bind call, which a Bind or a Refuse will answer."""
        manager, gang = self.manager, pod.gang
        assert gang
        workload = manager.workloads.get(gang)
        is_open = (
            workload is not None and workload.state is State.RESERVED and self._is_awaited(workload, pod.uid)
        )
        if not workload or not is_open or manager.cache.reservations[pod.uid].pod.node != node:
            raise NearfitError(self.reason(gang))
        workload.binding.hold(pod.uid)
        self.advance(workload)

    def advance(self, workload: Workload) -> None:
        """Binds a reserved gang once all its bind calls have arrived, or fails it at its deadline."""
        manager = self.manager
        assert workload.gang
        ready = {pod.uid for pod in workload.waiting}
        left = [pod for pod in workload.pods if pod.uid in ready]
        if missing := [pod for pod in left if pod.uid not in workload.binding.held_calls]:
            if manager.now >= workload.deadline:
                late = f"{len(missing)} of the {len(workload.pods)} pods, such as {missing[0].name}"
                self._fail(
                    workload,
                    "GangTimedOut",
                    f"kube-scheduler did not schedule {late}, within {manager.timeout(workload):g} s",
                )
        elif len(left) < (manager.cache.gangs.missing_members(workload.gang, workload.binding.assumed) or 0):
            self._fail(workload, "GangChanged", "the gang needs more pods than have reservations")
        else:
            self._bind(workload, left)

    def _bind(self, workload: Workload, pods: list[Pod]) -> None:
        manager = self.manager
        assert workload.gang
        planned = [
            found for pod in pods if (found := manager.cache.confirm(pod.uid, manager.now + BOUND_SECONDS))
        ]
        if len(planned) < len(pods):
            self._fail(workload, "PlanStale", "a node allocated some of the reserved capacity to another pod")
            return
        if not workload.binding.is_partial:
            manager.mark_partially_bound(workload)
        workload.binding.stop_holding(pod.uid for pod in pods)
        manager.move(
            workload, State.BINDING, "Binding", "the gang is being bound", workload.deadline - manager.now
        )
        manager.emit(bind_effect(workload.gang, planned))

    def on_bound(self, gang: GangName, written: Collection[PodUid], error: str) -> None:
        """After an error, the unbound pods keep their reservations, and kube-scheduler tries them again."""
        manager = self.manager
        if (workload := manager.workloads.get(gang)) and workload.state is State.BINDING:
            workload.binding.assume(written)
            if error:
                manager.move(
                    workload,
                    State.RESERVED,
                    "BindFailed",
                    f"not all pods were bound: {error}",
                    workload.deadline - manager.now,
                )
            else:
                workload.binding.set_partial(None)
                manager.move(workload, State.RUNNING)
                manager.record_event(
                    workload,
                    "GangScheduled",
                    f"the gang's {len(workload.pods)} pods were bound together",
                    warning=False,
                )
            manager.mark_dirty(gang)

    def _fail(self, workload: Workload, reason: str, cause: str) -> None:
        backoff = workload.retries.note_failure(self.manager.now, retry_at_once=workload.binding.is_partial)
        self.manager.stats.failures[reason] += 1
        message = f"{cause}. The gang's reservations were released, and it will be tried again"
        self.manager.move(workload, State.BACKOFF, reason, message, backoff)
        self.manager.record_event(workload, reason, message)
