"""The driver's own cap on the GPU memory of a cgroup, which it has from R615."""

import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from nearfit.config.limits import LimitSettings
from nearfit.host.cgroup_names import container_of
from nearfit.host.files import list_names
from nearfit.host.gpus import FAILED, GpuSource
from nearfit.host.pod_logs import ContainerNameCache
from nearfit.model.limits import UNLIMITED, InForce, Limit, ShareSample
from nearfit.model.state import NodeState
from nearfit.model.units import GpuUuid, PodUid
from nearfit.node.manager.pod_snapshot import PodSnapshot
from nearfit.node.manager.protocols import Enforcer

_CAPPED = InForce(Limit.DRIVER)
_RELIST_SECONDS = 30
_DRIVERS_CGROUP_ROOT = Path("/sys/fs/cgroup")


class DriverCap(Enforcer):
    def __init__(self, settings: LimitSettings, source: GpuSource) -> None:
        self._settings = settings
        self._source = source
        self._inputs: tuple[object, ...] = ()
        self._names = ContainerNameCache(settings.log_root)
        self._cgroups: Mapping[tuple[PodUid, str], list[str]] = {}

    def reconcile(self, state: NodeState, pods: PodSnapshot) -> None:
        """The pod's cgroup is capped too, which may hold a new container until its own cap is set."""
        if not self._settings.driver_limits or not (state.sliced or self._source.wanted_caps):
            return
        # A starting container changes `names`. An ending one changes no input, so we also relist on a timer.
        live, names = pods.cgroups, self._names.read()
        inputs = state.allocations, live, names, time.monotonic() // _RELIST_SECONDS
        if inputs == self._inputs:
            return
        wanted: dict[GpuUuid, dict[str, int]] = {}
        cgroups: dict[tuple[PodUid, str], list[str]] = {}
        capped = [a for a in state.all_allocations() if a.loads and a.pod in live and not live[a.pod].v1]
        for allocation in capped:
            path = live[allocation.pod].path
            for child in sorted(list_names(path)):
                if owner := names.container(container_of(child), allocation.pod):
                    cgroups.setdefault(owner, []).append(f"{path}/{child}")
            for uuid, load in allocation.loads.items():
                wanted.setdefault(uuid, {})[path] = load.memory
            for held in allocation.devices:
                for uuid in () if held.whole else held.gpus:
                    wanted[uuid] |= dict.fromkeys(
                        cgroups.get((allocation.pod, held.container), ()), held.memory
                    )
        self._cgroups, self._source.wanted_caps, self._inputs = cgroups, wanted, inputs

    def in_force(self, sample: ShareSample) -> InForce:
        share, caps = sample.share, sample.caps
        cgroups = self._cgroups.get((share.pod, share.container), ())
        for cgroup in cgroups:
            if caps.get(cgroup) != share.memory:
                return UNLIMITED
        return _CAPPED if cgroups else UNLIMITED

    def warnings(self) -> Iterator[str]:
        refused = [
            cgroup
            for uuid, reading in self._source.readings.items()
            if reading.failures.get("memory_cap") == FAILED
            for cgroup in self._source.wanted_caps.get(uuid, ())
            if cgroup not in reading.caps
        ]
        if refused:
            yield f"The driver refused a memory cap. {self._why_refused(refused)}"

    def _why_refused(self, cgroups: list[str]) -> str:
        """NVML's error does not say, so this looks for each condition that NVIDIA documents."""
        root = self._settings.cgroup_root
        if _driver_uses_dmem(root) and not all(os.path.exists(f"{path}/dmem.max") for path in cgroups):
            return (
                "It uses the dmem controller, which is not enabled for the pods' cgroups. "
                "Add +dmem to cgroup.subtree_control in each cgroup above the containers'."
            )
        if root != _DRIVERS_CGROUP_ROOT:
            return f"It needs the host's cgroups at {_DRIVERS_CGROUP_ROOT}, and --cgroup-root is {root}."
        if os.geteuid():
            return "Only root may set one. Run nearfit as root, or with --driver-limits=false."
        return (
            "Check that nearfit's container is privileged. "
            f"'nvidia-smi memory-limits --set --namespace {cgroups[0]}' shows the driver's own error."
        )


def _driver_uses_dmem(cgroup_root: Path) -> bool:
    try:
        return b"nvidia" in (cgroup_root / "dmem.capacity").read_bytes()
    except OSError:
        return False
