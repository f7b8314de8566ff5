"""Pins the systemd slices of bound pods, because what QRM's caller writes ends with each container."""

from collections.abc import Iterator
from pathlib import Path

from nearfit.host.cgroups import Cgroups
from nearfit.model.gpu_memory_nodes import cpuless_nodes
from nearfit.model.state import NodeState
from nearfit.model.units import PodUid
from nearfit.node.enforcers.systemd_pins import SystemdPins
from nearfit.placement.qrm.sets import Sets, bound_pods


class BoundPodPins:
    def __init__(self, host_root: Path, cgroups: Cgroups) -> None:
        self._systemd, self._cgroups = SystemdPins(host_root), cgroups
        self._pinned: set[PodUid] = set()

    def apply(self, state: NodeState) -> Iterator[str]:
        """Yields warnings."""
        bound = bound_pods(state)
        if not (wanted := bound.keys() | self._pinned):
            return
        cgroups, sets, cpuless = self._cgroups.pods(), Sets(state), cpuless_nodes(state.machine)
        # A pod that is no longer bound may have a pin from the device plugin, which then looks after it.
        wanted -= state.numa_pins.keys() - bound.keys()
        self._pinned = {pod for pod in wanted if pod in cgroups and cgroups[pod].unit}
        for pod in sorted(self._pinned):
            cgroup = cgroups[pod]
            if entry := bound.get(pod):
                nodes = sets.cpuset(pod, entry, cgroup.parent.forbidden(cpuless) if cpuless else cpuless)
            else:
                # The kernel refuses to empty the cpuset.mems of a running pod.
                nodes = sets.every | cpuless
            if warning := self._systemd.set(pod, cgroup, nodes):
                yield warning
            elif not entry:
                self._pinned.remove(pod)
        self._systemd.forget_all_but(self._pinned)
