"""Runs the dispatcher on the event loop while this process leads, and answers the extender from it."""

import asyncio
import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from nearfit.kube.election import LeaderElector
from nearfit.model.errors import NearfitError
from nearfit.scheduler.dispatcher.effect_runner import EffectRunner
from nearfit.scheduler.dispatcher.planner_protocol import read_answer
from nearfit.scheduler.framework.pods import GangName, Pod
from nearfit.scheduler.queue.dispatch_cycle import Dispatcher
from nearfit.scheduler.queue.permit import Verdict

log = logging.getLogger(__name__)

_IDLE_SECONDS = 0.25
# Changes that arrive together share one cycle.
_BATCH_SECONDS = 0.005


@dataclass
class DispatcherService:
    new_dispatcher: Callable[[], Dispatcher]
    elector: LeaderElector
    effects: EffectRunner
    not_ready_reason: Callable[[], str]
    clock: Callable[[], float]
    dispatcher: Dispatcher | None = None
    """This is None while another process leads."""
    _wake: asyncio.Event = field(default_factory=asyncio.Event)

    async def run(self) -> None:
        while True:
            self._wake.clear()
            self.run_once()
            timer = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._wake.set)
            await asyncio.sleep(_BATCH_SECONDS)
            await self._wake.wait()
            timer.cancel()

    def run_once(self) -> None:
        if self.dispatcher and not self.elector.is_leader:
            self.dispatcher.resign()
            self._run_effects()
            self.dispatcher = None
            log.info("another process is the leader, so this one is on standby")
        if self.elector.is_leader and not self.not_ready_reason() and self._current().run_cycle(self.clock()):
            self._wake.set()
        self._run_effects()

    def _current(self) -> Dispatcher:
        if self.dispatcher is None:
            self.dispatcher = self.new_dispatcher()
            # A partially bound gang must get its capacity back before any other pod is placed.
            self.dispatcher.run_cycle(self.clock(), most=0)
            log.info("this process is the leader, and runs the dispatcher")
        self.dispatcher.reconcile(self.clock())
        return self.dispatcher

    def _run_effects(self) -> None:
        if self.dispatcher:
            self.effects.run_pending(self.dispatcher, on_bound=self._wake.set)

    # The informers call these.

    def on_pod(self, before: Pod | None, after: Pod | None) -> None:
        if self.dispatcher:
            self.dispatcher.on_pod(before, after)
            if after and (answer := read_answer(after)):
                self.dispatcher.planner_requests.on_answer(*answer)
            self._wake_if_dirty()

    def on_pod_group(self, gang: GangName) -> None:
        if self.dispatcher:
            self.dispatcher.on_pod_group(gang)
            self._wake_if_dirty()

    def on_member_succeeded(self, gang: GangName) -> None:
        if self.dispatcher:
            self.dispatcher.on_member_succeeded(gang)
            self._wake_if_dirty()

    def _wake_if_dirty(self) -> None:
        if self.dispatcher and self.dispatcher.manager.has_dirty:
            self._wake.set()

    # The extender calls these.

    def filter(self, pod: Pod, offered: Collection[str]) -> Verdict | None:
        return self._take_over().permit.filter(pod, offered)

    def waits_for_gang(self, pod: Pod) -> bool:
        return self._take_over().permit.waits_for_gang(pod)

    async def bind(self, pod: Pod, node: str) -> None:
        """Returns when the pod has been bound with the rest of its gang."""
        dispatcher = self._take_over()
        # An earlier refusal of this pod must not answer this call.
        self._run_effects()
        dispatcher.permit.hold_bind_call(pod, node)
        outcome = self.effects.hold_bind_call(pod.uid)
        self._run_effects()
        if error := await outcome:
            raise NearfitError(error)

    def _take_over(self) -> Dispatcher:
        """Reservations must all be in one cache, so the process that kube-scheduler calls must lead."""
        self.elector.take_over()
        dispatcher = self._current()
        if dispatcher.manager.workloads:
            self._wake.set()
        return dispatcher
