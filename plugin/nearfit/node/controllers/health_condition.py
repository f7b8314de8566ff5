"""Keeps the node's condition for the health of its GPUs."""

from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

from nearfit.kube.nodes import Condition, NodeMarks, set_condition
from nearfit.model.gpu_health import UNKNOWN, Health, gpu_health
from nearfit.model.machine import Machine
from nearfit.model.names import GPUS_HEALTHY
from nearfit.node.controllers.node_watch import NodeWatch
from nearfit.node.controllers.node_writer import NodeWriter, Write

# A restart takes less than this, so it does not change the condition.
_UNKNOWN_AFTER = 60.0


class _Verdict(NamedTuple):
    health: Health
    since: str
    is_first: bool
    """This process has seen no other status, so the last transition may be older than `since`."""


class _Seen(NamedTuple):
    condition: Condition | None


class HealthCondition(NodeWriter[_Seen]):
    task_name = "node condition"
    burst = 3

    def __init__(self, watch: NodeWatch, clock: Callable[[], float]) -> None:
        super().__init__(watch)
        self._clock, self._decided_at = clock, clock()
        self._hardware: Machine | None = None
        self._health: Health | None = None
        self._verdict: _Verdict | None = None
        self._inherited: Condition | None = None
        """The condition as an earlier process left it."""

    def on_hardware(self, hardware: Machine) -> None:
        if hardware is not self._hardware:
            self._hardware, self._health = hardware, gpu_health(hardware)
        if self._health:
            self._decided_at = self._clock()
            self._decide(self._health)
        elif self._clock() - self._decided_at > _UNKNOWN_AFTER:
            self._decide(UNKNOWN)

    def _decide(self, health: Health) -> None:
        last = self._verdict
        if last and last.health == health:
            return
        if last and last.health.status == health.status:
            self._verdict = last._replace(health=health)
        else:
            self._verdict = _Verdict(health, _now(), is_first=last is None)
        self._wake.set()

    def _part_of(self, node: NodeMarks) -> _Seen:
        return _Seen(node.condition)

    def _goal(self) -> object:
        return self._verdict

    def _needed_write(self, seen: _Seen) -> Write | None:
        self._inherited = inherited = self._inherited or seen.condition or Condition(GPUS_HEALTHY)
        if not (verdict := self._verdict):
            return None
        since = verdict.since
        if verdict.is_first and inherited.status == verdict.health.status:
            since = inherited.last_transition_time or since
        wanted = Condition(GPUS_HEALTHY, *verdict.health, since)
        if wanted == seen.condition:
            return None
        return partial(set_condition, self._server, self._node, wanted, _now())


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
