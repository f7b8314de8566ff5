"""Carries out the dispatcher's effects: writes to the API server, events, and answers to held bind calls."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Coroutine
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any, TypeVarTuple

from nearfit.kube.client import ApiServer, Rejected
from nearfit.kube.events import Event, EventRecorder
from nearfit.kube.objects import ObjectRef
from nearfit.model import names
from nearfit.model.errors import NearfitError
from nearfit.model.units import PodUid
from nearfit.scheduler import api_writes as writes
from nearfit.scheduler.dispatcher import pod_groups
from nearfit.scheduler.dispatcher.planner_protocol import write_answer, write_ticket
from nearfit.scheduler.framework.pods import Pod
from nearfit.scheduler.queue.assignment import Assignment
from nearfit.scheduler.queue.dispatch_cycle import Dispatcher
from nearfit.scheduler.queue.effects import (
    Bind,
    Evict,
    RecordEvent,
    Refuse,
    Release,
    RequestPlan,
    SetStatus,
    Unmark,
)

log = logging.getLogger(__name__)

_RETRY_PAUSES = (0.5, 2, 0)
_MOST_TASKS_BEFORE_STATUS = 5000

_Args = TypeVarTuple("_Args")


@dataclass
class EffectRunner:
    server: ApiServer
    queue_events: EventRecorder
    eviction_events: EventRecorder
    status_writer: Executor
    """It has one thread, so statuses are written in order, and no binding waits behind them."""
    has_planners: Callable[[], bool]
    clock: Callable[[], float]
    _held_calls: dict[PodUid, asyncio.Future[str]] = field(default_factory=dict)
    _tasks: set[asyncio.Task[None]] = field(default_factory=set)
    _failure: str = ""

    def hold_bind_call(self, uid: PodUid) -> Awaitable[str]:
        """A Bind or a Refuse gives the result, which is an error or else empty."""
        self._answer([uid], "a later bind call for this pod has replaced this one")
        held = self._held_calls[uid] = asyncio.get_running_loop().create_future()
        return held

    def run_pending(self, dispatcher: Dispatcher, on_bound: Callable[[], object]) -> None:
        for effect in dispatcher.manager.take_effects():
            match effect:
                case Release(pod):
                    notice = self._notice_for_planners(dispatcher, pod)
                    self._start(self._retry(self._release, pod, notice))
                case RequestPlan():
                    self._start(
                        self._retry(writes.annotate, self.server, effect.pods[0], write_ticket(effect))
                    )
                case Bind():
                    self._start(self._bind(dispatcher, effect, on_bound))
                case Refuse(uids, reason):
                    self._answer(uids, reason)
                case Evict():
                    victims = ", ".join(pod.key for pod in effect.victims)
                    log.info("evicting %s: %s", victims, effect.message, extra={"event": effect.reason})
                    self._start(self._retry(writes.evict_victims, self.server, self.eviction_events, effect))
                case Unmark(pod):
                    self._start(self._retry(writes.annotate, self.server, pod, {names.ENDING: None}))
                case RecordEvent():
                    self._record(effect)
                case SetStatus() if len(self._tasks) < _MOST_TASKS_BEFORE_STATUS:
                    self._start(self._write_status(dispatcher, effect))
                case SetStatus(gang):
                    dispatcher.status_updater.retry(gang)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    def _answer(self, uids: Collection[PodUid], error: str) -> None:
        for uid in uids:
            if (held := self._held_calls.pop(uid, None)) and not held.done():
                held.set_result(error)

    async def _retry(self, write: Callable[[*_Args], Awaitable[None]], *args: *_Args) -> None:
        """If every attempt fails, the workload's deadline makes the dispatcher decide again."""
        for pause in _RETRY_PAUSES:
            try:
                await write(*args)
            except NearfitError as error:
                self._log_failure(error)
                if not isinstance(error, Rejected):
                    await asyncio.sleep(pause)
                    continue
            return

    async def _release(self, pod: Pod, notice: dict[str, str]) -> None:
        await writes.requeue(self.server, pod, self.clock(), notice)

    def _notice_for_planners(self, dispatcher: Dispatcher, pod: Pod) -> dict[str, str]:
        """Says where the pod was reserved, or one stale plan would make a planner's next plan stale too."""
        found = dispatcher.manager.cache.reservations.get(pod.uid) if self.has_planners() else None
        return write_answer("", [Assignment(pod, found.pod.node, found.allocation)]) if found else {}

    async def _bind(self, dispatcher: Dispatcher, order: Bind, on_bound: Callable[[], object]) -> None:
        written, error = list[PodUid](), ""

        async def bind(pod: Pod) -> None:
            nonlocal error
            try:
                await writes.bind(self.server, pod)
                written.append(pod.uid)
            except NearfitError as failure:
                error = f"{pod.name}: {failure}"

        for some in (order.first, order.last):
            await asyncio.gather(*map(bind, () if error else some))
        dispatcher.permit.on_bound(order.gang, written, error)
        self._answer(written, "")
        self._answer([pod.uid for pod in (*order.first, *order.last)], error)
        on_bound()

    def _record(self, order: RecordEvent) -> None:
        event = Event(order.reason, order.message, order.warning)
        if order.gang and order.group_uid:
            group = ObjectRef(*order.gang, order.group_uid, "PodGroup", pod_groups.API_VERSION)
            self.queue_events.record(group, event)
        # kube-scheduler records an event of its own on each pod that is bound.
        for pod in order.pods if order.reason != "GangScheduled" else ():
            self.queue_events.record(writes.reference(pod), event)

    async def _write_status(self, dispatcher: Dispatcher, order: SetStatus) -> None:
        loop = asyncio.get_running_loop()
        try:
            await loop.run_in_executor(self.status_writer, pod_groups.write_status, self.server, order)
        except NearfitError as error:
            self._log_failure(error)
            if not isinstance(error, Rejected):
                dispatcher.status_updater.retry(order.gang)

    def _log_failure(self, error: NearfitError) -> None:
        if str(error) != self._failure:
            log.warning("the dispatcher could not write to the API server: %s", error)
        self._failure = str(error)
