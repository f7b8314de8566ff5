"""The two writers of the node's status. They need the same permission, so they share one warning."""

from collections.abc import Callable, Iterable

from nearfit.model.machine import Machine
from nearfit.model.state import NodeState
from nearfit.node.controllers.allocatable import AllocatableLowerer
from nearfit.node.controllers.health_condition import HealthCondition
from nearfit.node.controllers.node_watch import NodeWatch
from nearfit.node.manager.protocols import Observer
from nearfit.runtime.tasks import TaskRunner


class NodeStatus(Observer):
    def __init__(self, watch: NodeWatch, hardware: Callable[[], Machine], clock: Callable[[], float]) -> None:
        """`hardware` gives the machine without cordons, which would hide that NVML has not read a GPU."""
        self.allocatable = AllocatableLowerer(watch, hardware)
        self._condition = HealthCondition(watch, clock)
        self._hardware = hardware

    def start(self, tasks: TaskRunner) -> None:
        self.allocatable.start(tasks)
        self._condition.start(tasks)

    def on_state(self, state: NodeState) -> None:
        self._condition.on_hardware(self._hardware())

    def warnings(self) -> Iterable[str]:
        if cause := self._condition.failure or self.allocatable.failure:
            yield f"The node's status cannot be written: {cause}. Fix that, or turn off --node-status."
