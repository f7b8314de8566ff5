"""Bringing the allocations of slices back in line with the pods, after a lost checkpoint or a reboot."""

import logging
from dataclasses import replace
from pathlib import Path

from nearfit.host.cgroup_names import container_of
from nearfit.host.pod_logs import read_names
from nearfit.model.allocation import SLICES, Allocation
from nearfit.model.state import NodeState
from nearfit.model.units import PodUid
from nearfit.node.frontends.deviceplugin.kubelet_pods import KubeletPods
from nearfit.node.frontends.deviceplugin.slice_specs import SliceSpecs
from nearfit.node.manager.transaction import Transaction

log = logging.getLogger(__name__)


def restore_from_specs(transaction: Transaction, pods: KubeletPods, specs: SliceSpecs) -> None:
    """A live pod with a CDI spec may be running on it, whatever the checkpoint says."""
    for pod in sorted(specs.pods() - transaction.state.of(SLICES).keys()):
        if pods.has_ended(pod):
            continue
        if allocation := specs.read(pod, pods.devices(pod)):
            log.info("rebuilt the allocation of pod %s from its CDI spec", pod)
            transaction.restore(replace(allocation, boot_id=pods.boot_id))
        else:
            transaction.set_unaccounted(transaction.state.unaccounted | {pod})


def mark_unaccounted(transaction: Transaction, pods: KubeletPods) -> None:
    """With no checkpoint, a live pod that has our device IDs and no spec may be running on any GPU."""
    unknown = pods.cgroups.keys() - transaction.state.of(SLICES).keys()
    suspects = {pod for pod in unknown if any(held.is_counted for held in pods.devices(pod).values())}
    transaction.set_unaccounted(transaction.state.unaccounted | suspects)


def clear_unaccounted(transaction: Transaction, pods: KubeletPods, log_root: Path) -> None:
    """A pod with none of our containers running can safely be placed again."""
    unaccounted, starting = transaction.state.unaccounted, pods.starting
    if not unaccounted:
        return
    names = read_names(log_root)

    def may_be_running(pod: PodUid) -> bool:
        devices = pods.devices(pod)
        ours = {name for name, held in devices.items() if held.is_counted and (pod, name) not in starting}
        if not ours:
            return not devices
        if pod not in names.pods and all(pod != other for other, _ in starting):
            return True
        running = pods.cgroups[pod].running()
        known = [names.container(container_of(name), pod) for name in running]
        # One unnamed cgroup is the sandbox, except under CRI-O, which may run a pod without one.
        sandboxes = 0 if any(name.startswith("crio") for name in running) else 1
        return known.count(None) > sandboxes or any(name in ours for _, name in filter(None, known))

    transaction.set_unaccounted(frozenset(filter(may_be_running, unaccounted)))


def resume_after_reboot(transaction: Transaction, pods: KubeletPods) -> None:
    """A pod that returns after a reboot keeps its allocation, unless that hardware did not return."""
    state = transaction.state
    for pod, allocation in state.of(SLICES).items():
        if allocation.boot_id != pods.boot_id and pod in pods.cgroups:
            if _hardware_is_gone(state, allocation):
                log.info("pod %s lost its GPU or NUMA node in the reboot, and will be placed again", pod)
                transaction.release(SLICES, [pod])
            elif state.machine.lists(allocation.loads):
                transaction.restore(replace(allocation, boot_id=pods.boot_id))


def _hardware_is_gone(state: NodeState, allocation: Allocation) -> bool:
    machine = state.machine
    return any(machine.gpu[uuid].fault for uuid in allocation.loads if uuid in machine.gpu) or not all(
        node in machine.node and machine.node[node].has_host_memory for node in allocation.numa
    )
