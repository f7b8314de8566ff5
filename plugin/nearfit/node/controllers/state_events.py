"""Telling of each change in the books: a line in the log, and an event where someone would look for one."""

import logging
from collections.abc import Callable

from nearfit.kube.actions import Event
from nearfit.model.errors import quote
from nearfit.model.machine import Gpu, Machine
from nearfit.model.state import Allocation, NodeState
from nearfit.model.units import PodUid, in_gib

log = logging.getLogger(__name__)

Post = Callable[[PodUid | None, Event], None]


class StateEvents:
    def __init__(self, known: NodeState, post: Post = lambda pod, event: None) -> None:
        self._known, self._post = known, post

    def tell(self, state: NodeState) -> None:
        before, self._known = self._known, state
        if state.pods is not before.pods:
            self._of_grants(before, state)
        if state.waiting is not before.waiting or state.held_back is not before.held_back:
            self._of_waiters(before, state)
        if state.qrm is not before.qrm:
            self._of_qrm(before, state)
        if state.machine is not before.machine:
            self._of_health(before, state)

    def _of_grants(self, before: NodeState, state: NodeState) -> None:
        for pod in before.pods.keys() - state.pods.keys():
            log.info("released pod %s", pod, extra={"event": "Released", "pod_uid": pod})
        for pod in state.pods.keys() - before.pods.keys():
            text = _describe(state.pods[pod], state.machine)
            log.info("granted pod %s: %s", pod, text, extra={"event": "Placed", "pod_uid": pod})
            self._post(pod, Event("Placed", f"Granted {text}", warning=False))

    def _of_qrm(self, before: NodeState, state: NodeState) -> None:
        for pod in before.qrm_holders.keys() - state.qrm_holders.keys():
            log.info("released the QRM grant of pod %s", pod, extra={"event": "Released", "pod_uid": pod})
        for pod, entry in state.qrm_holders.items():
            if pod not in before.qrm_holders or before.qrm_holders[pod].charges != entry.charges:
                text = _describe(Allocation(pod, numa=entry.charges), state.machine)
                log.info("bound pod %s: %s", pod, text, extra={"event": "MemoryBound", "pod_uid": pod})
                self._post(pod, Event("MemoryBound", f"Granted {text} through QRM", warning=False))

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
            log.info("%s", event.message, extra={"event": event.reason, "gpu": gpu.index, "uuid": gpu.uuid})
            for pod in [None, *{held.pod for held in state.holdings() if held.gpu == gpu.uuid}]:
                self._post(pod, event)


def _name(gpu: Gpu) -> str:
    return f"GPU {gpu.index} ({gpu.uuid})"


def _describe(allocation: Allocation, machine: Machine) -> str:
    parts = []
    for held in allocation.slices:
        gpus = " and ".join(_name(machine.gpu[uuid]) if uuid in machine.gpu else uuid for uuid in held.gpus)
        amount = f"{in_gib(held.memory)} GiB" + (f" and {held.percent}%" if held.percent else "")
        parts.append(f"{amount} of {'each of ' * (len(held.gpus) > 1)}{gpus} to {quote(held.container)}")
    return "; ".join(
        [*parts, *(f"{in_gib(size)} GiB on NUMA node {n}" for n, size in allocation.numa.items())]
    )
