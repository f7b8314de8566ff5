"""Cordons the GPUs that an operator has named in the node's annotation."""

import contextlib
from collections.abc import Iterable

from nearfit.kube.events import Event
from nearfit.kube.node_events import NodeEvents
from nearfit.kube.nodes import NodeMarks
from nearfit.model.cordons import names_gpu, parse_cordons, unmatched_warning
from nearfit.model.errors import NearfitError
from nearfit.model.gpu_health import is_described
from nearfit.model.machine import CORDONED, Gpu, Machine
from nearfit.model.state import NodeState
from nearfit.node.controllers.node_watch import NodeWatch
from nearfit.node.manager.manager import ResourceManager
from nearfit.node.manager.protocols import Observer


class Cordons(Observer):
    """Until the node has been read, the cordons are those in the checkpoint."""

    def __init__(self, watch: NodeWatch, manager: ResourceManager, events: NodeEvents) -> None:
        self._manager, self._events = manager, events
        self._entries: tuple[str, ...] = tuple(
            gpu.uuid for gpu in manager.state.machine.gpus if gpu.is_cordoned_by_operator
        )
        self._has_read = False
        self._refusal = self._warning = ""
        self._annotation: str | None = None
        """The last that the watch has seen. Everything else belongs to the manager's thread."""
        watch.subscribers.append(self._on_node)

    def cordon_reason(self, gpu: Gpu, state: NodeState) -> str:
        return CORDONED if self._entries and any(names_gpu(entry, gpu) for entry in self._entries) else ""

    def on_state(self, state: NodeState) -> None:
        warning = self._refusal or self._unmatched(state.machine)
        if warning and warning != self._warning:
            self._events.on_node(Event("InvalidCordon", warning))
        self._warning = warning

    def warnings(self) -> Iterable[str]:
        return [self._warning]

    def _unmatched(self, machine: Machine) -> str:
        """An entry may be for a GPU that the driver has yet to describe."""
        has_gpus = is_described(machine) and any(gpu.listed for gpu in machine.gpus)
        is_known = self._has_read and (machine.complete or has_gpus)
        return unmatched_warning(self._entries, machine.gpus) if is_known else ""

    def _on_node(self, node: NodeMarks | None) -> None:
        if node and node.cordons != self._annotation:
            self._annotation = node.cordons
            # The manager takes no more work once the process is stopping.
            with contextlib.suppress(RuntimeError):
                self._manager.submit(lambda: self._apply(node.cordons))

    def _apply(self, annotation: str) -> None:
        before = self._entries
        try:
            self._entries, self._refusal, self._has_read = parse_cordons(annotation), "", True
        except NearfitError as error:
            self._refusal = str(error)
        if self._entries != before:
            self._manager.reconcile()
