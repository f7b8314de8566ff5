"""The limits that the node sets: the driver's cap on a cgroup, and MPS's on a process."""

import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from nearfit.config.limits import LimitSettings
from nearfit.host.cdi import Edits
from nearfit.host.cgroup_names import container_of
from nearfit.host.cgroups import PodCgroup
from nearfit.host.files import list_names
from nearfit.host.gpus import FAILED, GpuSource, Reading
from nearfit.host.pod_logs import ContainerNameCache
from nearfit.model.errors import NearfitError
from nearfit.model.limits import InForce, Limit
from nearfit.model.state import DeviceShare, Holding, NodeState
from nearfit.model.units import MIB, GpuUuid, PodUid

_PIPES_INSIDE = "/run/nearfit/mps"
_RELIST_SECONDS = 30
_DRIVERS_CGROUP_ROOT = Path("/sys/fs/cgroup")


class Mps:
    def __init__(self, settings: LimitSettings) -> None:
        self._pipes, self._shm = settings.mps_pipe_dir, settings.mps_shm_dir

    def edits(self, held: DeviceShare) -> list[Edits]:
        if self._pipes is None:
            return []
        mounts = {_PIPES_INSIDE: self._pipes} | ({"/dev/shm": self._shm} if self._shm else {})
        # The directories prove nothing, since the chart creates them. Only the daemon creates its pipe.
        for path in (self._pipes / "control", *mounts.values()):
            if not os.path.exists(path):
                raise NearfitError(f"waiting for MPS: {path} is not there. Start the MPS control daemon.")
        # MPS numbers the GPUs as the container sees them.
        memory = ",".join(f"{index}={held.memory // MIB}M" for index in range(len(held.gpus)))
        env = [f"CUDA_MPS_PIPE_DIRECTORY={_PIPES_INSIDE}", f"CUDA_MPS_PINNED_DEVICE_MEM_LIMIT={memory}"]
        env += [f"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE={held.percent}"] if held.percent else []
        binds = [
            {"hostPath": str(host), "containerPath": inside, "options": ["rw", "bind", "nosuid", "nodev"]}
            for inside, host in mounts.items()
        ]
        return [{"env": env, "mounts": binds}]


class Limits:
    """The keeper's thread updates it, and any thread may ask what is in force."""

    def __init__(self, settings: LimitSettings, source: GpuSource) -> None:
        self._settings = settings
        self._source = source
        self._inputs: tuple[object, ...] = ()
        self._names = ContainerNameCache(settings.log_root)
        self._cgroups: Mapping[tuple[PodUid, str], list[str]] = {}

    def update(self, state: NodeState, pods: Mapping[PodUid, PodCgroup]) -> None:
        """The pod's cgroup is capped too. That may hold a container until its own cap is set."""
        if not self._settings.driver_limits or not (state.pods or self._source.wanted_caps):
            return
        # A container that starts changes the names. One that ends changes nothing here, hence the clock.
        inputs = state.pods, pods, (names := self._names.read()), time.monotonic() // _RELIST_SECONDS
        if inputs == self._inputs:
            return
        wanted: dict[GpuUuid, dict[str, int]] = {}
        cgroups: dict[tuple[PodUid, str], list[str]] = {}
        capped = [g for g in state.pods.values() if g.slices and g.pod in pods and not pods[g.pod].v1]
        for allocation in capped:
            path = pods[allocation.pod].path
            for child in sorted(list_names(path)):
                if owner := names.container(container_of(child), allocation.pod):
                    cgroups.setdefault(owner, []).append(f"{path}/{child}")
            for uuid, load in allocation.loads.items():
                wanted.setdefault(uuid, {})[path] = load.memory
            for held in allocation.slices:
                for uuid in held.gpus:
                    wanted[uuid] |= dict.fromkeys(
                        cgroups.get((allocation.pod, held.container), ()), held.memory
                    )
        self._cgroups, self._source.wanted_caps, self._inputs = cgroups, wanted, inputs

    def in_force(self, held: Holding, reading: Reading, all_mps: bool) -> InForce:
        """Only what was seen to hold: a cap read back, or MPS listing every process of the container."""
        cgroups = self._cgroups.get((held.pod, held.container), ())
        capped = (
            cgroups and reading.caps and all(reading.caps.get(cgroup) == held.memory for cgroup in cgroups)
        )
        mps = all_mps and self._settings.mps_pipe_dir is not None
        return InForce.of(
            Limit.DRIVER if capped else Limit.MPS if mps else Limit.NONE,
            Limit.MPS if mps and held.percent else Limit.NONE,
        )

    def troubles(self) -> Iterator[str]:
        pipes = self._settings.mps_pipe_dir
        if pipes and not os.path.exists(pipes / "control"):
            yield (
                f"No MPS daemon has its pipes in {pipes}, so containers with a slice wait to start, and new "
                "processes in running ones get none of MPS's limits. Start it."
            )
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
