"""Slices and NUMA memory: placing a pod when its first container starts, and handing over the allocation."""

from collections.abc import Iterable
from pathlib import Path

from nearfit.kubelet.manager_state import KubeletManagerState
from nearfit.model.allocation import SLICES
from nearfit.model.errors import NearfitError
from nearfit.model.state import NodeState
from nearfit.model.units import PodUid
from nearfit.node.frontends.deviceplugin import recovery
from nearfit.node.frontends.deviceplugin.kubelet_pods import KubeletPods
from nearfit.node.frontends.deviceplugin.promises import Promises
from nearfit.node.frontends.deviceplugin.requests import NotSeenYet, request_of
from nearfit.node.frontends.deviceplugin.slice_specs import SliceSpecs
from nearfit.node.manager.manager import ResourceManager
from nearfit.node.manager.transaction import Transaction
from nearfit.placement.fit import Refusal


class Refused(NearfitError):
    """The pod waits, and the kubelet will ask again."""


class Slices:
    def __init__(
        self,
        manager: ResourceManager,
        specs: SliceSpecs,
        promises: Promises,
        kubelet_managers: KubeletManagerState,
        device_checkpoint: Path,
        log_root: Path,
    ) -> None:
        self._manager, self._specs, self._kubelet_managers = manager, specs, kubelet_managers
        self._device_checkpoint, self._log_root = device_checkpoint, log_root
        self._promises = promises
        self._is_recovering = not manager.has_checkpoint
        self._tried_all_waiters = False
        self._waiters_tried_on: tuple[object, ...] | None = None

    def prepare(self, pods: KubeletPods) -> None:
        """Returns once the containers in `pods.starting` can start on their allocation."""
        state = self._manager.state
        # A container that restarts on its allocation needs no write, so a full disk does not stop it.
        known = (state.of(SLICES).get(pod) for pod, _ in pods.starting)
        if not all(allocation and allocation.boot_id == pods.boot_id for allocation in known):
            state = self._manager.sync(pods)
        # A race in the kubelet can give two pods the same IDs. Each has its own CDI names, so one that
        # was refused still cannot start.
        placed = {pod: container for pod, container in pods.starting if pod in state.of(SLICES)}
        if not placed:
            pod, _ = next(iter(pods.starting))
            if pods.api and (pods.api.get(pod) is None or pod not in state.waiting):
                raise NotSeenYet.on(pods.api)
            raise Refused(state.waiting[pod])
        for pod, container in placed.items():
            _refuse_unusable_gpus(state, pod, container)
            self._apply(pod, state, pods)

    def sync(self, transaction: Transaction, pods: KubeletPods) -> None:
        transaction.release(SLICES, _ended(transaction.state, pods))
        recovery.restore_from_specs(transaction, pods, self._specs)
        if self._is_recovering:
            recovery.mark_unaccounted(transaction, pods)
        recovery.clear_unaccounted(transaction, pods, self._log_root)
        recovery.resume_after_reboot(transaction, pods)

    def admit(self, transaction: Transaction, pods: KubeletPods) -> None:
        """Pods that have waited go first, oldest first, and then those that are starting."""
        state = transaction.state
        waiters = () if _room(state) == self._waiters_tried_on else state.waiting
        queue = dict.fromkeys([*waiters, *(pod for pod, _ in pods.starting if pod not in state.of(SLICES))])
        tried = [self._place(transaction, pod, pods) for pod in queue]
        self._tried_all_waiters = all(tried)

    def deliver(self, before: NodeState, state: NodeState, pods: KubeletPods) -> None:
        # Recovery is not over while the kubelet has a checkpoint that we could not read.
        self._is_recovering &= pods.checkpoint is None and self._device_checkpoint.exists()
        self._waiters_tried_on = _room(state) if self._tried_all_waiters else None
        old, new = before.of(SLICES), state.of(SLICES)
        for pod in self._specs.last_listed() - new.keys() - state.unaccounted:
            self._specs.remove(pod)
        self._manager.conditions.retain("delivery", new)
        if new is not old:
            # `prepare` applies those that are starting, so that it can give the kubelet the error.
            changed = {pod for pod, allocation in new.items() if old.get(pod) is not allocation}
            self._apply_all(changed.difference(pod for pod, _ in pods.starting), state, pods)

    def repair(self, state: NodeState, pods: KubeletPods) -> None:
        """Writes the specs that are missing, and tries again where a pin or a spec failed."""
        allocated, conditions = state.of(SLICES).keys(), self._manager.conditions
        failed = conditions.subjects("delivery")
        self._apply_all((allocated - self._specs.pods()) | (allocated & failed), state, pods)

    def _place(self, transaction: Transaction, pod: PodUid, pods: KubeletPods) -> bool:
        """Places the pod or has it wait. Returns whether enough was known about it to try."""
        devices, state = pods.devices(pod), transaction.state
        if not devices or pod in self._manager.evicting:
            return False
        try:
            request = request_of(pod, devices, state.machine, self._kubelet_managers, pods.api)
            outcome = transaction.allocate(request, self._promises.take_for_slices)
        except NearfitError as error:
            unseen = isinstance(error, NotSeenYet)
            # It is normal to be a moment behind the kubelet, and not worth a write.
            if unseen and pods.api and not pods.api.error:
                return pod not in state.waiting
            transaction.wait(pod, str(error))
            return not unseen
        if isinstance(outcome, Refusal):
            transaction.wait(pod, outcome.explain())
        return True

    def _apply(self, pod: PodUid, state: NodeState, pods: KubeletPods) -> None:
        """The limits come first, because the spec lets the containers start. It is harmless to repeat."""
        allocation = state.of(SLICES)[pod]
        self._manager.enforce(allocation, pods)
        if devices := pods.devices(pod):
            self._specs.write(allocation, devices, state.machine)
        self._manager.conditions.set(("delivery", pod), [])

    def _apply_all(self, uids: Iterable[PodUid], state: NodeState, pods: KubeletPods) -> None:
        for pod in sorted(pods.cgroups.keys() & uids):
            with self._manager.conditions.noting(("delivery", pod)):
                self._apply(pod, state, pods)


def _ended(state: NodeState, pods: KubeletPods) -> set[PodUid]:
    allocations = state.of(SLICES)
    doubtful = allocations.keys() - pods.cgroups.keys()
    doubtful |= allocations.keys() - pods.checkpoint.pods if pods.checkpoint else set()
    ended = {pod for pod in doubtful if pods.has_ended(pod, allocations[pod].boot_id)}
    return ended.union(filter(pods.has_ended, (*state.waiting, *state.unaccounted)))


def _room(state: NodeState) -> tuple[object, ...]:
    """All that decides whether a pod fits."""
    return state.machine, state.allocations, state.unaccounted, state.unallocated_use, state.promised


def _refuse_unusable_gpus(state: NodeState, pod: PodUid, container: str) -> None:
    for share in state.of(SLICES)[pod].devices:
        for uuid in share.gpus if share.container == container else ():
            if (gpu := state.machine.gpu.get(uuid)) and gpu.fault:
                raise Refused(
                    f"its GPU {gpu.index} is unhealthy: {gpu.fault}. "
                    "It starts when the GPU is healthy again; delete the pod to have it placed elsewhere."
                )
            if uuid in state.held_whole:
                raise Refused(
                    f"waiting for its GPU to be free: the kubelet gave {uuid} whole to another pod. "
                    "It starts when that pod has ended; delete this pod to have it placed elsewhere."
                )
