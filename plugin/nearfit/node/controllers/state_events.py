"""A log line for each change in the node's state, and an event where someone would look for one."""

import logging

from nearfit.kube.events import Event
from nearfit.kube.node_events import NodeEvents
from nearfit.model.allocation import QRM, SLICES, WHOLE_GPUS, Allocation, Source
from nearfit.model.errors import quote
from nearfit.model.machine import Gpu, Machine
from nearfit.model.state import Allocations, NodeState
from nearfit.model.units import PodUid, in_gib
from nearfit.node.manager.protocols import Observer

log = logging.getLogger(__name__)


class StateEvents(Observer):
    def __init__(self, known: NodeState, events: NodeEvents | None) -> None:
        self._known, self._events = known, events

    def on_state(self, state: NodeState) -> None:
        before, self._known = self._known, state
        if state.allocations is not before.allocations:
            # The kubelet chooses whole GPUs, so there is no decision of ours to report for those.
            for source in sorted({*before.allocations, *state.allocations} - {WHOLE_GPUS}):
                if state.of(source) is not before.of(source):
                    self._of_allocations(source, before.of(source), state)
        if state.waiting is not before.waiting or state.held_back is not before.held_back:
            self._of_waiters(before, state)
        if state.machine is not before.machine:
            self._of_health(before, state)
            self._of_cordons(before.machine, state.machine)

    def _post(self, pod: PodUid, event: Event) -> None:
        if self._events:
            self._events.on_pod(pod, event)

    def _of_allocations(self, source: Source, before: Allocations, state: NodeState) -> None:
        now, through = state.of(source), "" if source == SLICES else f" through {source}"
        reason = "MemoryBound" if source == QRM else "Placed"
        changed = [pod for pod, new in now.items() if new is not before.get(pod)]
        for pod in (*(before.keys() - now.keys()), *changed):
            if _holdings(before.get(pod)) and not _holdings(now.get(pod)):
                log.info(
                    "released the allocation of pod %s%s",
                    pod,
                    through,
                    extra={"event": "Released", "pod_uid": pod},
                )
        for pod in changed:
            if _holdings(new := now[pod]) not in (None, _holdings(before.get(pod))):
                text = _describe(new, state.machine) + through
                log.info("pod %s is allocated %s", pod, text, extra={"event": reason, "pod_uid": pod})
                self._post(pod, Event(reason, f"Allocated {text}", warning=False))

    def _of_waiters(self, before: NodeState, state: NodeState) -> None:
        known = before.all_waiting
        for pod, reason in state.all_waiting.items():
            # The numbers after the colon change with every other pod that comes or goes.
            if reason.partition(":")[0] != known.get(pod, "").partition(":")[0]:
                log.info("pod %s waits: %s", pod, reason, extra={"event": "WaitingForGrant", "pod_uid": pod})
                self._post(pod, Event("WaitingForGrant", reason[:1].upper() + reason[1:]))

    def _of_health(self, before: NodeState, state: NodeState) -> None:
        for gpu in state.machine.gpus:
            was = before.machine.gpu.get(gpu.uuid)
            if bool(gpu.fault) == bool(was and was.fault):
                continue
            event = Event("GpuHealthy", f"{_name(gpu)} is healthy again", warning=False)
            if gpu.fault:
                event = Event("GpuUnhealthy", f"{_name(gpu)} is unhealthy: {gpu.fault}")
            self._post_on_node(gpu, event)
            for pod in {held.pod for held in state.container_gpus() if held.gpu == gpu.uuid}:
                self._post(pod, event)

    def _of_cordons(self, before: Machine, machine: Machine) -> None:
        known = {gpu.uuid for gpu in before.gpus if gpu.is_cordoned_by_operator}
        for gpu in machine.gpus:
            if gpu.is_cordoned_by_operator and gpu.uuid not in known:
                text = f"{_name(gpu)} is cordoned, and takes no new pod"
                self._post_on_node(gpu, Event("GpuCordoned", text, warning=False))
            elif not gpu.is_cordoned_by_operator and gpu.uuid in known:
                text = f"{_name(gpu)} is no longer cordoned"
                self._post_on_node(gpu, Event("GpuUncordoned", text, warning=False))

    def _post_on_node(self, gpu: Gpu, event: Event) -> None:
        log.info("%s", event.message, extra={"event": event.reason, "gpu": gpu.index, "uuid": gpu.uuid})
        if self._events:
            self._events.on_node(event)


def _holdings(allocation: Allocation | None) -> object:
    """None if it takes nothing of the node, as for a pod that QRM has not bound."""
    return (
        (allocation.devices, allocation.numa)
        if allocation and (allocation.devices or allocation.numa)
        else None
    )


def _name(gpu: Gpu) -> str:
    return f"GPU {gpu.index} ({gpu.uuid})"


def _describe(allocation: Allocation, machine: Machine) -> str:
    parts = []
    for held in allocation.devices:
        gpus = " and ".join(_name(machine.gpu[uuid]) if uuid in machine.gpu else uuid for uuid in held.gpus)
        amount = f"{in_gib(held.memory)} GiB" + (f" and {held.percent}%" if held.percent else "")
        parts.append(f"{amount} of {'each of ' * (len(held.gpus) > 1)}{gpus} to {quote(held.container)}")
    return "; ".join(
        [*parts, *(f"{in_gib(size)} GiB on NUMA node {n}" for n, size in allocation.numa.items())]
    )
