"""Making room for a pod, and keeping it. kube-scheduler ends victims only if its own filters failed."""

import asyncio
import logging
from collections.abc import Callable, Collection, Mapping

from nearfit.config.scheduler import SchedulerSettings
from nearfit.kube.client import ApiServer
from nearfit.kube.events import EventRecorder
from nearfit.model.errors import NearfitError
from nearfit.model.units import PodUid
from nearfit.scheduler import api_writes as writes
from nearfit.scheduler.framework.cluster import NOMINATED_SECONDS, Promise
from nearfit.scheduler.framework.framework import Attempt
from nearfit.scheduler.framework.pods import Pod
from nearfit.scheduler.framework.preemption import SETTLING_SECONDS, Candidate, amend, find_candidate
from nearfit.scheduler.framework.table import Mask
from nearfit.scheduler.framework.victims import Rules
from nearfit.scheduler.informers import Mirror
from nearfit.scheduler.queue.effects import End

log = logging.getLogger(__name__)


class Preemptor:
    def __init__(
        self,
        settings: SchedulerSettings,
        mirror: Mirror,
        server: ApiServer,
        events: EventRecorder,
        clock: Callable[[], float],
    ) -> None:
        self.victims, self._events = 0, events
        self._settings, self._mirror, self._server, self._clock = settings, mirror, server, clock
        self._cluster = mirror.cluster
        self._tasks: dict[PodUid, asyncio.Task[None]] = {}

    def awaited(self, pod: Pod) -> str:
        """The node on which room is already being freed for it."""
        if not (promise := self._cluster.nominations.get(pod.uid)):
            return ""
        if pod.uid not in self._tasks and not self._cluster.is_being_freed(pod):
            return ""
        self._cluster.renew_nominations([pod], self._clock())
        return promise.pod.node

    def search(self, attempt: Attempt, offered: Mask) -> Candidate | None:
        return find_candidate(attempt, offered, rules) if (rules := self.rules()) else None

    def amend(self, attempt: Attempt, proposed: Mapping[int, Collection[PodUid]]) -> Candidate | None:
        return amend(attempt, proposed, rules) if (rules := self.rules()) else None

    def rules(self) -> Rules | None:
        if not self._settings.preemption:
            return None
        budgets = {namespace: some.values() for namespace, some in self._mirror.budgets.items()}
        return Rules(
            self._clock(),
            self._settings.protect_new_pods,
            budgets,
            self._cluster.reservations,
            self._cluster.gangs,
        )

    def follow(self, pod: Pod, found: Candidate | None, *, evict: bool) -> None:
        promise = found and Promise(
            pod.planned(found.node, found.allocation), found.allocation, self._clock() + NOMINATED_SECONDS
        )
        self._cluster.nominate(pod.uid, promise)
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
            self._tasks[pod.uid] = asyncio.create_task(self._end(pod, found.victims if evict else []))

    async def _end(self, pod: Pod, victims: list[Pod]) -> None:
        try:
            await asyncio.to_thread(
                writes.end, self._server, self._events, End.for_preemptor(pod, victims, self._cluster.gangs)
            )
            await asyncio.sleep(SETTLING_SECONDS)
        except NearfitError as error:
            log.warning("could not preempt for %s: %s", pod.key, error)
            self._cluster.nominate(pod.uid, None)
        finally:
            self._tasks.pop(pod.uid, None)
