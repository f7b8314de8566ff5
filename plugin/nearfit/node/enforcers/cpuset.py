"""Pins a pod's cpuset to the NUMA nodes of its host memory and of its GPUs' memory."""

import logging
from collections.abc import Callable, Iterator, Mapping

from nearfit.config.host import HostSettings
from nearfit.host.cgroups import PodCgroup
from nearfit.kubelet.manager_state import KubeletManagerState
from nearfit.model import names
from nearfit.model.allocation import QRM, Allocation
from nearfit.model.gpu_memory_nodes import cpuless_nodes, gpu_nodes, with_memory
from nearfit.model.state import NodeState
from nearfit.model.units import NumaId, PodUid, in_gib, join_ids
from nearfit.node.enforcers.systemd_pins import SystemdPins
from nearfit.node.manager.pod_snapshot import PodSnapshot
from nearfit.node.manager.protocols import Enforcer
from nearfit.runtime.conditions import Conditions

log = logging.getLogger(__name__)

_REPAIR_SECONDS = 3
_PINS_AT_A_TIME = 28


class CpusetPins(Enforcer):
    """QRM's caller writes the cpusets of its own pods, so those are left alone."""

    def __init__(self, settings: HostSettings, conditions: Conditions, clock: Callable[[], float]) -> None:
        self._systemd = SystemdPins(settings.host_root)
        self._managers = KubeletManagerState(settings.kubelet_dir)
        self._conditions, self._clock = conditions, clock
        self._repair_due = clock()
        self._next_turn = 0

    def apply(self, allocation: Allocation, state: NodeState, pods: PodSnapshot) -> None:
        if _is_pinned_by_us(allocation):
            self._pin(allocation, state, pods.cgroups[allocation.pod])

    def reconcile(self, state: NodeState, pods: PodSnapshot) -> None:
        """Puts back pins that something else has changed."""
        for kind in ("pin", "systemd", "memory limit"):
            self._conditions.retain(kind, state.numa_pins)
        if self._clock() < self._repair_due:
            return
        self._repair_due = self._clock() + _REPAIR_SECONDS
        live = [a for a in state.all_allocations() if a.pod in pods.cgroups and _is_pinned_by_us(a)]
        # The pods take turns, so that a full node costs no more than a half-empty one.
        start = self._next_turn if self._next_turn < len(live) else 0
        self._next_turn = start + _PINS_AT_A_TIME
        for allocation in live[start : self._next_turn]:
            with self._conditions.noting(("pin", pod := allocation.pod)):
                if self._pin(allocation, state, pods.cgroups[pod]):
                    log.warning("pinned pod %s to NUMA node %s again", pod, join_ids(allocation.numa))
        self._systemd.forget_all_but(state.numa_pins.keys())
        self._conditions.set("GPU memory", self._missing_gpu_memory(state, pods.cgroups))

    def _pin(self, allocation: Allocation, state: NodeState, cgroup: PodCgroup) -> bool:
        """Returns True if the cgroup had to be changed."""
        pod = allocation.pod
        allocated = sum(state.numa_pins[pod].values())
        self._conditions.set(("memory limit", pod), [_limit_warning(pod, allocated, cgroup.memory_limit())])
        # A second writer would make the Memory Manager's accounting wrong, and fight with QRM's caller.
        bound = state.of(QRM).get(pod)
        if (bound and bound.numa) or self._managers.pinned_nodes(pod):
            self._conditions.set(("systemd", pod), [])
            return False
        nodes = _gpu_memory(state, allocation, cgroup).union(allocation.numa)
        intact = cgroup.is_pinned(nodes)
        # systemd comes first, because it may have switched off the slice's cpuset controller.
        # If it fails, the pod still starts, on the direct write.
        self._conditions.set(("systemd", pod), [self._systemd.set(pod, cgroup, nodes)])
        if not intact:
            cgroup.pin(nodes)
        return not intact

    def _missing_gpu_memory(self, state: NodeState, cgroups: Mapping[PodUid, PodCgroup]) -> Iterator[str]:
        """Warnings of cpusets that keep a pod from its GPU's memory, and that are not ours to change."""
        if not any(gpu.may_have_memory_node for gpu in state.machine.gpus):
            return
        needed: dict[PodCgroup, set[NumaId]] = {}
        for pod in sorted({held.pod for held in state.container_gpus()} & cgroups.keys()):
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


def _is_pinned_by_us(allocation: Allocation) -> bool:
    return bool(allocation.numa) and allocation.source != QRM


def _limit_warning(pod: PodUid, allocated: int, limit: int | None) -> str:
    if limit is not None and limit <= allocated:
        return ""
    has = "no memory limit" if limit is None else f"a memory limit of {-(-limit >> 20)} MiB"
    return (
        f"Pod {pod} has {has}, so it can take more than its {in_gib(allocated)} GiB from its NUMA node. "
        f"Give its containers memory limits that add up to no more than its {names.NUMA_MEMORY}."
    )


def _gpu_memory(state: NodeState, allocation: Allocation, cgroup: PodCgroup) -> frozenset[NumaId]:
    if not (cpuless := cpuless_nodes(state.machine)):
        return frozenset()
    nodes, incomplete = gpu_nodes(state, allocation.pod)
    # Until NVML says which nodes the pod needs, an existing pin keeps its nodes and a new one gets all.
    if incomplete or not state.machine.complete:
        if (earlier := cgroup.mems()) - cpuless == allocation.numa.keys():
            nodes |= cpuless & earlier
        elif incomplete:
            nodes = cpuless
    return nodes - cgroup.parent.forbidden(nodes) if nodes else nodes
