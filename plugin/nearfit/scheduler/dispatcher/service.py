"""The dispatcher at work: it runs while this process leads, and its effects are written to the API server."""

import asyncio
import logging
from collections.abc import Callable, Collection, Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from nearfit.kube.client import Rejected
from nearfit.kube.events import Event, EventRecorder
from nearfit.kube.objects import ObjectRef
from nearfit.model import names
from nearfit.model.errors import NearfitError
from nearfit.model.units import PodUid
from nearfit.scheduler import api_writes as writes
from nearfit.scheduler.cache.cluster import Cache
from nearfit.scheduler.dispatcher import planner_protocol, pod_groups
from nearfit.scheduler.dispatcher.leases import Leases
from nearfit.scheduler.framework.pods import GangName, Pod
from nearfit.scheduler.queue.assignment import Assignment
from nearfit.scheduler.queue.dispatch_cycle import Dispatcher
from nearfit.scheduler.queue.effects import (
    Bind,
    Effect,
    Evict,
    RecordEvent,
    Refuse,
    Release,
    RequestPlan,
    SetStatus,
    Unmark,
)
from nearfit.scheduler.queue.permit import Verdict

log = logging.getLogger(__name__)

_TICK = 0.25
_RETRY_PAUSES = (0.5, 2, 0)
_MOST_NEWS = 5000


@dataclass
class DispatcherService:
    cache: Cache
    leases: Leases
    make: Callable[[], Dispatcher]
    not_ready_reason: Callable[[], str]
    events: EventRecorder
    status_writer: ThreadPoolExecutor
    """One thread, so that a later status cannot be overtaken, and no binding waits behind one."""
    dispatcher: Dispatcher | None = None
    _wake: asyncio.Event = field(default_factory=asyncio.Event)
    _held: dict[PodUid, asyncio.Future[str]] = field(default_factory=dict)
    _tasks: set[asyncio.Task[None]] = field(default_factory=set)
    _failure: str = ""

    async def run(self) -> None:
        self.cache.on_pod = self._note
        await asyncio.gather(self.leases.run(as_planner=False), self._keep_stepping())

    async def _keep_stepping(self) -> None:
        while True:
            self._wake.clear()
            if self.dispatcher and not self.leases.leads:
                self.dispatcher.resign()
                self._act()
                self.dispatcher = None
                log.info("another process now leads")
            if (
                self.leases.leads
                and not self.not_ready_reason()
                and self._current().step(self.leases.clock())
            ):
                self._wake.set()
            self._act()
            timer = asyncio.get_running_loop().call_later(_TICK, self._wake.set)
            # Changes that come together share a step.
            await asyncio.sleep(0.005)
            await self._wake.wait()
            timer.cancel()

    def _current(self) -> Dispatcher:
        if self.dispatcher is None:
            self.dispatcher = self.make()
            # A gang that was cut short gets its room back before any other pod is placed.
            self.dispatcher.step(self.leases.clock(), most=0)
            log.info("this process now leads")
        self.dispatcher.catch_up(self.leases.clock())
        return self.dispatcher

    def _note(self, before: Pod | None, after: Pod | None) -> None:
        if self.dispatcher:
            self.dispatcher.note(before, after)
            if after and (answer := planner_protocol.read_answer(after)):
                self.dispatcher.dispatching.answer(*answer)
            if self.dispatcher.manager.dirty:
                self._wake.set()

    def note_group(self, gang: GangName) -> None:
        if self.dispatcher:
            self.dispatcher.manager.dirty[gang] = None
            self._wake.set()

    def _called(self) -> Dispatcher:
        self.leases.take_the_lead()
        dispatcher = self._current()
        if dispatcher.manager.workloads:
            self._wake.set()
        return dispatcher

    def filter(self, pod: Pod, offered: Collection[str]) -> Verdict | None:
        return self._called().permit.filter(pod, offered)

    def waits_for_gang(self, pod: Pod) -> bool:
        return self._called().permit.waits_for_gang(pod)

    async def bind(self, pod: Pod, node: str) -> None:
        dispatcher = self._called()
        self._act()
        dispatcher.permit.hold_bind_call(pod, node)
        self._answer([pod.uid], "a later call took its place")
        held = self._held[pod.uid] = asyncio.get_running_loop().create_future()
        self._act()
        if error := await held:
            raise NearfitError(error)

    def _answer(self, uids: Collection[PodUid], error: str) -> None:
        for uid in uids:
            if (held := self._held.pop(uid, None)) and not held.done():
                held.set_result(error)

    def _act(self) -> None:
        for effect in self.dispatcher.take_effects() if self.dispatcher else ():
            if work := self._work(effect):
                self._tasks.add(task := asyncio.create_task(work))
                task.add_done_callback(self._tasks.discard)

    def _work(self, effect: Effect) -> Coroutine[Any, Any, None] | None:
        server = self.leases.server
        match effect:
            case Refuse(uids, reason):
                self._answer(uids, reason)
            case Release(pod):
                notes = self._for_planners(pod)
                return self._write(lambda: writes.requeue(server, pod, self.leases.clock(), notes))
            case RequestPlan():
                return self._write(
                    lambda: writes.annotate(server, effect.pods[0], planner_protocol.write_ticket(effect))
                )
            case Evict():
                log.info(
                    "evicting %s: %s",
                    ", ".join(pod.key for pod in effect.victims),
                    effect.message,
                    extra={"event": effect.reason},
                )
                return self._write(lambda: writes.end(server, self.events, effect))
            case Unmark(pod):
                return self._write(lambda: writes.annotate(server, pod, {names.ENDING: None}))
            case Bind():
                return self._bind(effect)
            case RecordEvent() | SetStatus() if len(self._tasks) < _MOST_NEWS:
                return self._report(effect)
            case SetStatus(gang) if self.dispatcher:
                self.dispatcher.status_updater.retry(gang)
        return None

    def _for_planners(self, pod: Pod) -> dict[str, str]:
        """Where it was reserved. Or one stale plan would make a planner's next one stale too."""
        reservation = self.cache.reservations.get(pod.uid) if self.leases.known_planners else None
        return (
            planner_protocol.write_answer("", [Assignment(pod, reservation.pod.node, reservation.allocation)])
            if reservation
            else {}
        )

    async def _write(self, write: Callable[[], object]) -> None:
        """If it keeps failing, the unit's own deadline brings it round again."""
        for pause in _RETRY_PAUSES:
            try:
                await asyncio.to_thread(write)
            except NearfitError as error:
                self._complain(error)
                if not isinstance(error, Rejected):
                    await asyncio.sleep(pause)
                    continue
            return

    async def _bind(self, order: Bind) -> None:
        dispatcher, written, error = self.dispatcher, list[PodUid](), ""

        async def bind(pod: Pod) -> None:
            nonlocal error
            try:
                await asyncio.to_thread(writes.bind, self.leases.server, pod)
                written.append(pod.uid)
            except NearfitError as failure:
                error = f"{pod.name}: {failure}"

        for some in (order.first, order.last):
            await asyncio.gather(*map(bind, () if error else some))
        if dispatcher:
            dispatcher.permit.bound(order.gang, written, error)
        self._answer(written, "")
        self._answer([pod.uid for pod in (*order.first, *order.last)], error)
        self._wake.set()

    async def _report(self, news: RecordEvent | SetStatus) -> None:
        try:
            await asyncio.get_running_loop().run_in_executor(self.status_writer, self._post, news)
        except NearfitError as error:
            self._complain(error)
            if isinstance(news, SetStatus) and self.dispatcher and not isinstance(error, Rejected):
                self.dispatcher.status_updater.retry(news.gang)

    def _post(self, news: RecordEvent | SetStatus) -> None:
        if isinstance(news, SetStatus):
            pod_groups.write_status(self.leases.server, news)
            return
        about = list(map(writes.name_of, news.pods if news.reason != "GangScheduled" else ()))
        if news.gang and news.group_uid:
            about.insert(0, ObjectRef(*news.gang, news.group_uid, "PodGroup", pod_groups.API_VERSION))
        for thing in about:
            self.events.record(thing, Event(news.reason, news.message, news.warning))

    def _complain(self, error: NearfitError) -> None:
        if str(error) != self._failure:
            log.warning("the dispatcher could not write: %s", error)
        self._failure = str(error)
