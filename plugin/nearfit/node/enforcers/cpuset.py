"""A pod's pin: the nodes of its host memory and of its GPUs' memory, in its cgroup and in systemd."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from nearfit.host.cgroups import PodCgroup
from nearfit.kubelet.manager_state import Managers
from nearfit.model.gpu_memory_nodes import cpuless_nodes, gpu_nodes, with_memory
from nearfit.model.state import Books
from nearfit.model.units import NumaId, PodUid, join_ids
from nearfit.node.enforcers.systemd_pins import SystemdPins
from nearfit.runtime.conditions import Problems


class Pins:
    def __init__(self, host_root: Path, managers: Managers, problems: Problems) -> None:
        self._systemd, self._managers, self._problems = SystemdPins(host_root), managers, problems

    def apply(self, books: Books, pod: PodUid, cgroup: PodCgroup) -> bool:
        """True if the cgroup had to be changed."""
        # A second writer would make the Memory Manager's accounting wrong, and fight with QRM's caller.
        if books.qrm_nodes(pod) or self._managers.pinned_nodes(pod):
            self._problems.set(("systemd", pod), [])
            return False
        nodes = _gpu_memory(books, pod, cgroup).union(books.pods[pod].numa)
        intact = cgroup.is_pinned(nodes)
        # systemd comes first, because it may have switched off the slice's cpuset controller.
        # If it fails, the pod still starts, on the direct write.
        self._problems.set(("systemd", pod), [self._systemd.set(pod, cgroup, nodes)])
        if not intact:
            cgroup.pin(nodes)
        return not intact

    def forget_ended(self, books: Books) -> None:
        self._systemd.forget_all_but(books.pods.keys())

    def missing_gpu_memory(self, books: Books, cgroups: Mapping[PodUid, PodCgroup]) -> Iterator[str]:
        """Warnings of cpusets that keep a pod from its GPU's memory, and that are not ours to change."""
        if not any(gpu.may_have_memory_node for gpu in books.machine.gpus):
            return
        needed: dict[PodCgroup, set[NumaId]] = {}
        for pod in sorted({holding.pod for holding in books.holdings()} & cgroups.keys()):
            nodes = with_memory(books.machine, gpu_nodes(books, pod).known)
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


def _gpu_memory(books: Books, pod: PodUid, cgroup: PodCgroup) -> frozenset[NumaId]:
    if not (cpuless := cpuless_nodes(books.machine)):
        return frozenset()
    nodes, incomplete = gpu_nodes(books, pod)
    # Until NVML says which nodes the pod needs, an earlier pin loses none and a new one has them all.
    if incomplete or not books.machine.complete:
        if (earlier := cgroup.mems()) - cpuless == books.pods[pod].numa.keys():
            nodes |= cpuless & earlier
        elif incomplete:
            nodes = cpuless
    return nodes - cgroup.parent.forbidden(nodes) if nodes else nodes
