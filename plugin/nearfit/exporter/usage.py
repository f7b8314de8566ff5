"""Whose processes are on each GPU."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from nearfit.core.units import GpuUuid
from nearfit.host.cgroup_names import Owner
from nearfit.host.gpus import Process, Reading
from nearfit.host.procfs import process_owner


@dataclass(frozen=True, slots=True)
class GpuUse:
    reading: Reading
    by_owner: Mapping[Owner, list[Process]]
    unresolved: int
    """Processes that procfs does not have: they just ended, or we lack the host's PID namespace."""


class Usage:
    """Resolves each reading as it arrives, before a PID in it can pass to another process."""

    def __init__(self, proc_root: Path, interval: float) -> None:
        self._proc_root = proc_root
        self._fresh_for = 2 * interval + 3
        self._latest: Mapping[GpuUuid, GpuUse] = {}

    def observe(self, reading: Reading) -> None:
        by_owner: dict[Owner, list[Process]] = {}
        unresolved = 0
        for process in reading.processes or ():
            owner = process_owner(self._proc_root, process.pid)
            if owner is None:
                unresolved += 1
            else:
                by_owner.setdefault(owner, []).append(process)
        self._latest = {**self._latest, reading.uuid: GpuUse(reading, by_owner, unresolved)}

    def age(self, uuid: GpuUuid) -> float | None:
        use = self._latest.get(uuid)
        return time.monotonic() - use.reading.taken if use else None

    def fresh(self, uuid: GpuUuid) -> GpuUse | None:
        """None once the GPU has gone quiet: an old value must not pass for a current one."""
        use = self._latest.get(uuid)
        return use if use and time.monotonic() - use.reading.taken <= self._fresh_for else None
