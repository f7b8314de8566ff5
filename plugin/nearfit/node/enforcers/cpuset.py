"""A pod's pin: the nodes of its host memory and of its GPUs' memory, in its cgroup and in systemd."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from nearfit.host.cgroups import PodCgroup
from nearfit.kubelet.manager_state import KubeletManagerState
from nearfit.model.gpu_memory_nodes import cpuless_nodes, gpu_nodes, with_memory
from nearfit.model.state import NodeState
from nearfit.model.units import NumaId, PodUid, join_ids
from nearfit.node.enforcers.systemd_pins import SystemdPins
from nearfit.runtime.conditions import Conditions


class Pins:
    def __init__(self, host_root: Path, managers: KubeletManagerState, conditions: Conditions) -> None:
        self._systemd, self._managers, self._conditions = SystemdPins(host_root), managers, conditions

    def apply(self, state: NodeState, pod: PodUid, cgroup: PodCgroup) -> bool:
        """True if the cgroup had to be changed."""
        # A second writer would make the Memory Manager's accounting wrong, and fight with QRM's caller.
        if state.qrm_nodes(pod) or self._managers.pinned_nodes(pod):
            self._conditions.set(("systemd", pod), [])
            return False
        nodes = _gpu_memory(state, pod, cgroup).union(state.pods[pod].numa)
        intact = cgroup.is_pinned(nodes)
        # systemd comes first, because it may have switched off the slice's cpuset controller.
        # If it fails, the pod still starts, on the direct write.
        self._conditions.set(("systemd", pod), [self._systemd.set(pod, cgroup, nodes)])
        if not intact:
            cgroup.pin(nodes)
        return not intact

    def forget_ended(self, state: NodeState) -> None:
        self._systemd.forget_all_but(state.pods.keys())

    def missing_gpu_memory(self, state: NodeState, cgroups: Mapping[PodUid, PodCgroup]) -> Iterator[str]:
        """Warnings of cpusets that keep a pod from its GPU's memory, and that are not ours to change."""
        if not any(gpu.may_have_memory_node for gpu in state.machine.gpus):
            return
        needed: dict[PodCgroup, set[NumaId]] = {}
        for pod in sorted({holding.pod for holding in state.holdings()} & cgroups.keys()):
            nodes = with_memory(state.machine, gpu_nodes(state, pod).known)
            needed.setdefault(cgroups[pod].parent, set()).update(nodes)
            if (managed := self._managers.pinned_nodes(pod)) and nodes - managed:
                yield (
                    f"CUDA will fail in pod {pod}: the kubelet's Memory Manager keeps it from NUMA node "
                    f"{join_ids(nodes - managed)}, which is its GPU's memory. Set the kubelet's "
                    "memoryManagerPolicy to None, or give the pod a QoS class other than Guaranteed."
                )
        for parent, wanted in needed.items():
            if forbidden := parent.forbidden(wanted):
                yield (
                    f"CUDA will fail in pods under {parent.path}: its cpuset forbids NUMA node "
                    f"{join_ids(forbidden)}, which is their GPU's memory. Add that node to the cpuset.mems "
                    "of that cgroup and of those above it."
                )


def _gpu_memory(state: NodeState, pod: PodUid, cgroup: PodCgroup) -> frozenset[NumaId]:
    if not (cpuless := cpuless_nodes(state.machine)):
        return frozenset()
    nodes, incomplete = gpu_nodes(state, pod)
    # Until NVML says which nodes the pod needs, an earlier pin loses none and a new one has them all.
    if incomplete or not state.machine.complete:
        if (earlier := cgroup.mems()) - cpuless == state.pods[pod].numa.keys():
            nodes |= cpuless & earlier
        elif incomplete:
            nodes = cpuless
    return nodes - cgroup.parent.forbidden(nodes) if nodes else nodes
