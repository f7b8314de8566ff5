"""Evicts victims for a pod, and nominates their node.

kube-scheduler itself preempts only if its own filters failed.
"""

import asyncio
import logging
from collections.abc import Callable, Collection, Mapping

from nearfit.config.scheduler import SchedulerSettings
from nearfit.kube.client import ApiServer
from nearfit.kube.events import EventRecorder
from nearfit.model.errors import NearfitError
from nearfit.model.units import PodUid
from nearfit.scheduler import api_writes as writes
from nearfit.scheduler.cache.cluster import NOMINATED_SECONDS, Cache, Reservation
from nearfit.scheduler.framework.cycle import SchedulingCycle
from nearfit.scheduler.framework.node_table import Mask
from nearfit.scheduler.framework.pods import Pod
from nearfit.scheduler.framework.preemption import SETTLING_SECONDS, Candidate, amend, find_candidate
from nearfit.scheduler.framework.victims import DisruptionBudget, PreemptionRules
from nearfit.scheduler.queue.effects import Evict

log = logging.getLogger(__name__)


class Preemptor:
    def __init__(
        self,
        settings: SchedulerSettings,
        cache: Cache,
        budgets: Callable[[], Mapping[str, Collection[DisruptionBudget]]],
        server: ApiServer,
        events: EventRecorder,
        clock: Callable[[], float],
    ) -> None:
        self.victims = 0
        self._settings, self._cache, self._budgets = settings, cache, budgets
        self._server, self._events, self._clock = server, events, clock
        self._tasks: dict[PodUid, asyncio.Task[None]] = {}

    def nominated_node(self, pod: Pod) -> str:
        """Returns the node on which capacity is still being freed for the pod, and renews the nomination."""
        if not (reservation := self._cache.nominations.get(pod.uid)):
            return ""
        if pod.uid not in self._tasks and not self._cache.is_being_freed(pod):
            return ""
        self._cache.renew_nominations([pod], self._clock())
        return reservation.pod.node

    def search(self, cycle: SchedulingCycle, offered: Mask) -> Candidate | None:
        return find_candidate(cycle, offered, rules) if (rules := self.rules()) else None

    def amend(self, cycle: SchedulingCycle, proposed: Mapping[int, Collection[PodUid]]) -> Candidate | None:
        return amend(cycle, proposed, rules) if (rules := self.rules()) else None

    def rules(self) -> PreemptionRules | None:
        if not self._settings.preemption:
            return None
        return PreemptionRules(
            self._clock(),
            self._settings.protect_new_pods,
            self._budgets(),
            self._cache.reservations,
            self._cache.gangs.collateral_victims,
        )

    def nominate(self, pod: Pod, found: Candidate | None, *, evict: bool) -> None:
        reservation = found and Reservation(
            pod.planned(found.node, found.allocation), found.allocation, self._clock() + NOMINATED_SECONDS
        )
        self._cache.nominate(pod.uid, reservation)
        if found and found.victims:
            self.victims += len(found.victims)
            victims = ", ".join(victim.key for victim in found.victims)
            log.info(
                "preempting %s on %s for %s",
                victims,
                found.node,
                pod.key,
                extra={"event": "Preempted", "pod_uid": pod.uid},
            )
            self._tasks[pod.uid] = asyncio.create_task(self._evict(pod, found.victims if evict else []))

    async def _evict(self, pod: Pod, victims: list[Pod]) -> None:
        try:
            await writes.evict_victims(
                self._server, self._events, Evict.for_preemptor(pod, victims, self._cache.gangs)
            )
            await asyncio.sleep(SETTLING_SECONDS)
        except NearfitError as error:
            log.warning("could not preempt for %s: %s", pod.key, error)
            self._cache.nominate(pod.uid, None)
        finally:
            self._tasks.pop(pod.uid, None)
