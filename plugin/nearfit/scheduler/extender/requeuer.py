"""Requeues unschedulable pods in kube-scheduler when they may fit.

kube-scheduler cannot see capacity being freed on a GPU, and would retry such a pod only after 5 minutes.
"""

import asyncio
import logging
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from functools import partial

from nearfit.kube.client import ApiServer, Rejected
from nearfit.model.errors import NearfitError
from nearfit.model.units import PodUid
from nearfit.scheduler import api_writes as writes
from nearfit.scheduler.cache.cluster import Cache
from nearfit.scheduler.extender.preemptor import Preemptor
from nearfit.scheduler.framework.cycle import Profile, SchedulingCycle
from nearfit.scheduler.framework.search_budget import OutOfTime

log = logging.getLogger(__name__)

_PAUSE = 0.25
# A periodic sweep repeats failed writes. It also finds preemptors that were blocked by a disruption budget, a
# newly started pod or a binding in progress.
_SWEEP_SECONDS = 15


@dataclass
class Requeuer:
    cache: Cache
    not_ready_reason: Callable[[], str]
    preemptor: Preemptor
    schedulers: Collection[str]
    server: ApiServer
    clock: Callable[[], float]
    _missed: set[PodUid] = field(default_factory=set)

    async def run(self) -> None:
        cache, loop, swept = self.cache, asyncio.get_running_loop(), 0.0
        while True:
            began, changed = loop.time(), set[str]()
            if cache.changed and not self.not_ready_reason():
                changed, cache.changed = cache.changed, changed
                await self._requeue(partial(self._fits, nodes=changed))
            if began - swept > _SWEEP_SECONDS and not self.not_ready_reason():
                await self._requeue(self._could_start)
                self._missed &= cache.waiting.keys()
                swept = loop.time()
            # However many pods wait, the pause leaves most of the time to kube-scheduler's calls.
            await asyncio.sleep(max(_PAUSE, min(2 * (loop.time() - began), 10)))

    async def _requeue(self, could_start: Callable[[SchedulingCycle], bool]) -> None:
        cache, blocked_shapes = self.cache, set[Hashable]()
        waiting = (
            pod
            for pod in cache.waiting.values()
            if pod.scheduler in self.schedulers and not cache.gangs.waits_for_gang(pod)
        )
        for pod in sorted(waiting, key=lambda pod: (-pod.priority, pod.created)):
            await asyncio.sleep(0)
            shape = pod.uid if pod.uid in cache.nominations else pod.shape
            if pod.uid in cache.waiting and pod.uid not in cache.reservations and shape not in blocked_shapes:
                with cache.snapshot_for(pod) as table:
                    cycle = SchedulingCycle(
                        Profile(scorers={}, clock=self.clock), pod, table, cache.histogram
                    )
                    if cycle.status.failed or not could_start(cycle):
                        blocked_shapes.add(shape)
                        continue
                self._missed.discard(pod.uid)
                try:
                    await writes.requeue(self.server, pod, self.clock())
                except NearfitError as error:
                    log.warning("could not requeue %s: %s", pod.key, error)
                    self._missed |= set() if isinstance(error, Rejected) else {pod.uid}

    def _fits(self, cycle: SchedulingCycle, nodes: Collection[str]) -> bool:
        among = cycle.context.table.named(nodes)
        try:
            return next(cycle.choices(cycle.filter(among)), None) is not None
        except OutOfTime:
            return True

    def _could_start(self, cycle: SchedulingCycle) -> bool:
        if cycle.context.pod.uid in self._missed:
            return True
        if self.preemptor.nominated_node(cycle.context.pod):
            return False
        found = self.preemptor.search(cycle, cycle.context.table.alive)
        return found is not None and bool(found.victims)
