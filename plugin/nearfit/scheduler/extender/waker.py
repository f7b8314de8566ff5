"""kube-scheduler cannot see room appear on a GPU, and would try a waiting pod only after 5 minutes."""

import asyncio
import logging
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from functools import partial

from nearfit.kube.client import ApiServer, Rejected
from nearfit.model.errors import NearfitError
from nearfit.model.units import PodUid
from nearfit.scheduler import api_writes as writes
from nearfit.scheduler.extender.preemptor import Preemptor
from nearfit.scheduler.framework.effort import OutOfTime
from nearfit.scheduler.framework.framework import Attempt, Profile
from nearfit.scheduler.informers import Mirror

log = logging.getLogger(__name__)

_PAUSE = 0.25
# A write may have failed. A budget, a protected start or a binding may have been in a preemptor's way.
_SWEEP_SECONDS = 15


@dataclass
class Waker:
    mirror: Mirror
    preemptor: Preemptor
    schedulers: Collection[str]
    server: ApiServer
    clock: Callable[[], float]
    _missed: set[PodUid] = field(default_factory=set)

    async def run(self) -> None:
        cluster, loop, swept = self.mirror.cluster, asyncio.get_running_loop(), 0.0
        while True:
            began, changed = loop.time(), set[str]()
            if cluster.changed and not self.mirror.trouble:
                changed, cluster.changed = cluster.changed, changed
                await self._wake(partial(self._fits, nodes=changed))
            if began - swept > _SWEEP_SECONDS and not self.mirror.trouble:
                await self._wake(self._could_start)
                self._missed &= cluster.waiting.keys()
                swept = loop.time()
            # However many wait, it leaves most of the time to kube-scheduler's calls.
            await asyncio.sleep(max(_PAUSE, min(2 * (loop.time() - began), 10)))

    async def _wake(self, has_hope: Callable[[Attempt], bool]) -> None:
        cluster, hopeless = self.mirror.cluster, set[Hashable]()
        waiting = (
            pod
            for pod in cluster.waiting.values()
            if pod.scheduler in self.schedulers and not cluster.gangs.holds_back(pod)
        )
        for pod in sorted(waiting, key=lambda pod: (-pod.priority, pod.created)):
            await asyncio.sleep(0)
            shape = pod.uid if pod.uid in cluster.nominations else pod.shape
            if pod.uid in cluster.waiting and pod.uid not in cluster.reservations and shape not in hopeless:
                with cluster.seen_by(pod) as table:
                    attempt = Attempt(Profile(scorers={}, clock=self.clock), pod, table, cluster.mix)
                    if attempt.status.failed or not has_hope(attempt):
                        hopeless.add(shape)
                        continue
                self._missed.discard(pod.uid)
                try:
                    await asyncio.to_thread(writes.wake, self.server, pod, self.clock())
                except NearfitError as error:
                    log.warning("could not wake %s: %s", pod.key, error)
                    self._missed |= set() if isinstance(error, Rejected) else {pod.uid}

    def _fits(self, attempt: Attempt, nodes: Collection[str]) -> bool:
        table = attempt.cycle.table
        among = table.mask([table.columns[name] for name in nodes if name in table.columns])
        try:
            return next(attempt.choices(attempt.filter(among)), None) is not None
        except OutOfTime:
            return True

    def _could_start(self, attempt: Attempt) -> bool:
        if attempt.cycle.pod.uid in self._missed:
            return True
        if self.preemptor.awaited(attempt.cycle.pod):
            return False
        found = self.preemptor.search(attempt, attempt.cycle.table.alive)
        return found is not None and bool(found.victims)
