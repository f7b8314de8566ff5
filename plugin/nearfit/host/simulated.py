"""A simulated GPU backend, for the demo and for clusters without GPUs."""

import os
import time
import uuid
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from nearfit.host.cdi import GPU_UUIDS
from nearfit.host.files import list_names
from nearfit.host.gpus import Device, DeviceInventory, GpuSource, Process, Reading
from nearfit.model.units import MIB, GpuUuid
from nearfit.runtime.tasks import TaskRunner

_DRIVER_RESERVE = 512 * MIB
_DEFAULT_USE_PERCENT = 75


class SimulatedGpus(GpuSource):
    """GPUs in NVLink pairs, spread over the NUMA nodes. By default, a container uses 3/4 of its slice."""

    def __init__(self, interval: float, sizes: Sequence[int], nodes: Sequence[int], proc_root: Path) -> None:
        super().__init__(interval)
        self._proc_root = proc_root
        self._devices = {
            index: Device(
                index,
                GpuUuid(f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, f'nearfit simulated GPU {index}')}"),
                "Simulated GPU",
                size,
                reserved=min(size, _DRIVER_RESERVE),
                bus_id=f"simulated-{index}",
                near_nodes=(nodes[index * len(nodes) // len(sizes)],) if nodes else (),
                nvlinks=(f"simulated-{index ^ 1}",) * 12,
            )
            for index, size in enumerate(sizes)
        }

    def start(self, tasks: TaskRunner) -> None:
        self._publish(DeviceInventory(len(self._devices), self._devices, driver="simulated"))
        tasks.start("simulated GPUs", partial(self._run, tasks))

    def _run(self, tasks: TaskRunner) -> None:
        while tasks.is_running:
            users = list(self._users())
            for device in self._devices.values():
                processes = tuple(process for gpus, process in users if device.uuid in gpus)
                busy = min(1, sum(process.busy or 0 for process in processes) / 100)
                values = {
                    "memory_used_bytes": sum(process.memory or 0 for process in processes),
                    "utilization_ratio": busy,
                    "power_watts": 70 + 630 * busy,
                    "temperature_celsius": round(35 + 40 * busy),
                }
                self._record(Reading(device.uuid, time.monotonic(), values, processes))
            tasks.sleep(self.interval)

    def _users(self) -> Iterator[tuple[str, Process]]:
        """Yields the first process of each container that has a slice, with the UUIDs of its GPUs."""
        seen = set()
        for pid in sorted(int(name) for name in list_names(self._proc_root) if name.isdigit()):
            directory = self._proc_root / str(pid)
            try:
                lines = os.fsdecode((directory / "environ").read_bytes()).split("\0")
                env = dict(line.split("=", 1) for line in lines if "=" in line)
                memory, percent = int(env["NEARFIT_GPU_MEMORY_BYTES"]), int(env["NEARFIT_GPU_PERCENT"])
                use = int(env.get("SIMULATED_GPU_USE_PERCENT", _DEFAULT_USE_PERCENT))
                gpus, cgroup = env[GPU_UUIDS], (directory / "cgroup").read_bytes()
            except (OSError, KeyError, ValueError):
                continue
            if cgroup not in seen and 0 <= memory < 1 << 60 and 0 <= percent <= 100 and 0 <= use <= 1000:
                seen.add(cgroup)
                yield gpus, Process(pid, memory * use // 100, min(100, (percent or 100) * use // 100))
