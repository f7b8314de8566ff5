"""Attributes each GPU's processes to their containers."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from nearfit.exporter.averages import Averages
from nearfit.host import procfs
from nearfit.host.cgroup_names import Owner, owner_of
from nearfit.host.gpus import Process, Reading
from nearfit.model.units import GpuUuid

_MPS_SERVER = b"nvidia-cuda-mps"


@dataclass(frozen=True, slots=True)
class GpuUse:
    reading: Reading
    by_owner: Mapping[Owner, list[Process]]
    unresolved: list[Process]
    """These processes have just ended, have lost their PID to another, or are outside our PID namespace."""
    samples: int
    has_hidden_processes: bool = False
    """A process has stayed unresolved, so a container that seems to be idle may own it."""
    averaged: Mapping[int, Process] = field(default_factory=dict)
    """The processes of `by_owner` by PID, with their mean utilization in place of this reading's."""


class _Resolver:
    """Finds the owners of one GPU's processes.

    It remembers only the last reading, which bounds its memory.
    """

    def __init__(self, proc_root: Path) -> None:
        self._root = str(proc_root)
        self._owners: dict[bytes, Owner] = {}
        self._known: dict[int, tuple[Owner, procfs.ProcessStart | None]] = {}

    def resolve(self, reading: Reading) -> tuple[dict[Owner, list[Process]], list[Process]]:
        by_owner: dict[Owner, list[Process]] = {}
        owners, known, unresolved = {}, {}, []
        server_is_busy = False
        for process in reading.processes or ():
            text = procfs.read_file(self._root, process.pid, "cgroup")
            if not text:
                unresolved.append(process)
                continue
            if text not in owners:
                owners[text] = self._owners.get(text) or owner_of(text.decode(errors="replace"))
            owner, before = owners[text], self._known.get(process.pid)
            if before and before[0] == owner:
                born = before[1]
            else:
                born = procfs.process_start(self._root, process.pid)
                # The reading describes an earlier process that had this PID.
                if (born and born.is_after(reading.taken)) or (before and _differ(before[1], born)):
                    unresolved.append(process)
                    continue
            known[process.pid] = owner, born
            server_is_busy |= bool(process.busy and born and born.command.startswith(_MPS_SERVER))
            by_owner.setdefault(owner, []).append(process)
        self._owners, self._known = owners, known
        return (_without_false_idleness(by_owner) if server_is_busy else by_owner), unresolved


def _differ(a: procfs.ProcessStart | None, b: procfs.ProcessStart | None) -> bool:
    return a is not None and b is not None and a.ticks != b.ticks


def _without_false_idleness(by_owner: dict[Owner, list[Process]]) -> dict[Owner, list[Process]]:
    """The driver charges MPS clients' work to their server, so a client that reads 0 may be busy."""
    return {
        owner: [replace(p, busy=None) if p.mps and not p.busy else p for p in processes]
        for owner, processes in by_owner.items()
    }


def fresh_for(interval: float) -> float:
    """Returns the age in seconds after which a reading is stale."""
    return 2 * interval + 3


class Usage:
    """Attributes each reading as it arrives, which leaves little time for a PID to be reused."""

    def __init__(self, proc_root: Path, interval: float) -> None:
        self.fresh_for = fresh_for(interval)
        self.latest: Mapping[GpuUuid, GpuUse] = {}
        self._proc_root = proc_root
        self._resolvers: dict[GpuUuid, _Resolver] = {}
        self._averages: dict[GpuUuid, Averages] = {}

    def observe(self, reading: Reading) -> None:
        uuid = reading.uuid
        if uuid not in self._resolvers:
            self._resolvers[uuid], self._averages[uuid] = _Resolver(self._proc_root), Averages()
        by_owner, unresolved = self._resolvers[uuid].resolve(reading)
        last = self.latest.get(uuid)
        has_hidden_processes = bool(
            last and {p.pid for p in last.unresolved}.intersection(p.pid for p in unresolved)
        )
        averaged = {} if reading.processes is None else self._averages[uuid].add(by_owner, reading.taken)
        use = GpuUse(
            reading, by_owner, unresolved, last.samples + 1 if last else 1, has_hidden_processes, averaged
        )
        self.latest = {**self.latest, uuid: use}

    def is_current(self, use: GpuUse) -> bool:
        return not use.reading.fault and time.monotonic() - use.reading.taken <= self.fresh_for
