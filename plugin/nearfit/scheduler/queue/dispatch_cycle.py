"""The dispatcher's parts, in the order in which they act. A new one finds again all that it needs."""

from collections.abc import Callable

from nearfit.model import names
from nearfit.scheduler.cache.cluster import Cache
from nearfit.scheduler.framework.cycle import Profile
from nearfit.scheduler.framework.pods import Pod
from nearfit.scheduler.framework.victims import PreemptionRules
from nearfit.scheduler.queue.effects import Effect
from nearfit.scheduler.queue.manager import QueueManager, QueueOptions, QueueStats
from nearfit.scheduler.queue.nominator import Nominator
from nearfit.scheduler.queue.permit import Permit
from nearfit.scheduler.queue.planner_requests import Dispatching
from nearfit.scheduler.queue.planners import Planners
from nearfit.scheduler.queue.reconcile import reconcile
from nearfit.scheduler.queue.status_updater import StatusUpdater
from nearfit.scheduler.queue.workload import State

# Budgets and patience change with no change of room.
_LOOK_AGAIN_SECONDS = 2
# With many kinds of unit waiting, the later ones would never be reached if each opening started over.
_FEW_LANES, _FIRST_LANES, _SECONDS_PER_LANE = 4, 50, 0.005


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
        self.dispatching = Dispatching(
            self.manager, profile, planners, Nominator(self.manager, profile, rules)
        )
        self.permit = Permit(self.manager, profile)
        self.status_updater = StatusUpdater(self.manager)
        self._openings = cache.generation
        self._unparked = self._first_at = self._all_at = self._recorded = 0.0
        for pod in cache.pods.values():
            self.note(None, pod)

    def note(self, before: Pod | None, after: Pod | None) -> None:
        """For each change to a pod, once the cluster has it."""
        for pod in filter(None, (before, after)):
            if pod.gang:
                self.manager.dirty[pod.gang] = None
            if names.GATE in pod.gates or pod.uid in self.manager.workloads:
                self.manager.dirty[pod.uid] = None
        if after and after.node:
            self.manager.count(after)
        elif before and not after:
            self.manager.discount(before.uid)

    def catch_up(self, now: float) -> None:
        """Before any question is put to the barrier."""
        manager = self.manager
        manager.now = now
        while manager.dirty:
            dirty, manager.dirty = manager.dirty, {}
            for key in dirty:
                reconcile(manager, key)
                if (
                    (workload := manager.workloads.get(key))
                    and workload.gang
                    and workload.state is State.RESERVED
                ):
                    self.permit.advance(workload)

    def step(self, now: float, most: int = 8) -> bool:
        """True if there is more to do at once."""
        manager = self.manager
        due = (
            workload
            for workload in manager.with_deadline
            if now >= workload.deadline and workload.state is not State.DISPATCHED
        )
        manager.dirty |= dict.fromkeys(
            workload.key for workload in sorted(due, key=lambda workload: workload.number)
        )
        self.catch_up(now)
        self._unpark(now)
        # Twice, since one that was parked may be ahead of those that planners have answered.
        most = self._dispatch(most)
        if most >= 0:
            self.dispatching.follow_up()
            most = self._dispatch(most)
        if now - self._recorded >= 1:
            self._recorded = now
            self.status_updater.update()
        return most < 0

    def _dispatch(self, most: int) -> int:
        manager = self.manager
        while workload := manager.queue.first():
            if workload.partially_bound_since is None and (
                len(manager.in_flight) >= manager.options.max_in_flight or (most := most - 1) < 0
            ):
                break
            if not self.dispatching.dispatch(workload):
                break
        return most

    def _unpark(self, now: float) -> None:
        cache, queue = self.manager.cache, self.manager.queue
        has_changed = cache.generation != self._openings or now - self._unparked >= _LOOK_AGAIN_SECONDS
        if has_changed and now >= self._first_at:
            self._openings, self._unparked, lanes = cache.generation, now, queue.inadmissible_lanes
            self._first_at = now + max(0, min(lanes, _FIRST_LANES) - _FEW_LANES) * _SECONDS_PER_LANE
            queue.requeue_inadmissible(None if now >= self._all_at else _FIRST_LANES)
            if now >= self._all_at:
                self._all_at = now + max(0, lanes - _FIRST_LANES) * 2 * _SECONDS_PER_LANE

    def take_effects(self) -> list[Effect]:
        effects, self.manager.effects = self.manager.effects, []
        return effects

    def resign(self) -> None:
        for key in list(self.manager.workloads):
            self.manager.drop(key)
