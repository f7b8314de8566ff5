"""Limits on each process, through an MPS daemon that the operator runs."""

import os
from collections.abc import Iterator
from pathlib import Path

from nearfit.host.cdi import Edits
from nearfit.model.allocation import Allocation, DeviceShare
from nearfit.model.errors import NearfitError
from nearfit.model.limits import UNLIMITED, InForce, Limit, ShareSample
from nearfit.model.units import MIB
from nearfit.node.manager.protocols import Enforcer

_PIPES_INSIDE = "/run/nearfit/mps"
_MEMORY, _MEMORY_AND_COMPUTE = InForce(Limit.MPS), InForce(Limit.MPS, Limit.MPS)


class Mps(Enforcer):
    def __init__(self, pipes: Path, shm: Path | None) -> None:
        self._pipes, self._shm = pipes, shm

    def edits(self, allocation: Allocation, share: DeviceShare) -> list[Edits]:
        mounts = {_PIPES_INSIDE: self._pipes} | ({"/dev/shm": self._shm} if self._shm else {})
        # The directories prove nothing, since the chart creates them. Only the daemon creates its pipe.
        for path in (self._pipes / "control", *mounts.values()):
            if not os.path.exists(path):
                raise NearfitError(f"waiting for MPS: {path} is not there. Start the MPS control daemon.")
        # MPS numbers the GPUs as the container sees them.
        memory = ",".join(f"{index}={share.memory // MIB}M" for index in range(len(share.gpus)))
        env = [f"CUDA_MPS_PIPE_DIRECTORY={_PIPES_INSIDE}", f"CUDA_MPS_PINNED_DEVICE_MEM_LIMIT={memory}"]
        env += [f"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE={share.percent}"] if share.percent else []
        binds = [
            {"hostPath": str(host), "containerPath": inside, "options": ["rw", "bind", "nosuid", "nodev"]}
            for inside, host in mounts.items()
        ]
        return [{"env": env, "mounts": binds}]

    def in_force(self, sample: ShareSample) -> InForce:
        if not sample.all_mps:
            return UNLIMITED
        return _MEMORY_AND_COMPUTE if sample.share.percent else _MEMORY

    def warnings(self) -> Iterator[str]:
        pipes = self._pipes
        if not os.path.exists(pipes / "control"):
            yield (
                f"No MPS daemon has its pipes in {pipes}, so containers with a slice wait to start, and new "
                "processes in running ones get none of MPS's limits. Start it."
            )
