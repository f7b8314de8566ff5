"""Builds the model's `Machine` from a GPU backend, sysfs and the settings."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import combinations
from pathlib import Path

from nearfit.config.host import GpuSettings
from nearfit.host.gpus import FAILED, Device, DeviceInventory, GpuSource
from nearfit.host.health_checker import HealthChecker
from nearfit.host.holds import Holds
from nearfit.host.missing import find_missing
from nearfit.host.sysfs import pci_numa_node, read_numa_nodes, read_nvidia_gpus
from nearfit.model.drivers import UPGRADE_DRIVER, driver_problem
from nearfit.model.errors import NearfitError, quote
from nearfit.model.machine import Gpu, Links, Machine, NumaNode, Pool
from nearfit.model.state import NodeState
from nearfit.model.units import GIB, GpuUuid, NumaId, join_ids
from nearfit.placement.links import pair_score

_REREAD_SECONDS = 10
_READING_TIMEOUT = 30


class Inventory:
    def __init__(
        self,
        settings: GpuSettings,
        source: GpuSource,
        clock: Callable[[], float] = time.monotonic,
        *,
        read_only: bool = False,
    ) -> None:
        """With `read_only`, the holds in the state directory are read but never changed."""
        self._settings = settings
        self._source = source
        self._clock = clock
        self._described: DeviceInventory | None = None
        self._read_at = clock()
        self._hardware = Machine()
        self._machine = Machine()
        self._made_from: tuple[object, ...] = ()
        self._holds = Holds(settings, read_only=read_only)
        self._health = HealthChecker(settings, source, self._holds)
        self._nodes = read_numa_nodes(settings.sys_root)
        unknown = set(settings.reserved_memory.by_node) - {node.id for node in self._nodes}
        if unknown:
            have = ", ".join(str(node.id) for node in self._nodes) or "none"
            raise NearfitError(f"--reserved-memory names NUMA node {min(unknown)}. This machine has: {have}.")

    def resume(self, stored: Machine) -> None:
        """Restores the GPUs' health as an earlier process recorded it during this boot."""
        self._health.resume(stored, self._clock())

    def machine(self, state: NodeState) -> Machine:
        """Returns the current machine.

        `state` only identifies GPUs that the driver cannot identify at the moment. The node's totals never
        come from it.
        """
        inventory, now = self._refresh(), self._clock()
        faults = self._health.faults(now)
        gpus = [self._with_health(gpu, faults, now) for gpu in self._hardware.gpus]
        gpus += self._missing(inventory, faults, state)
        nameless = max(0, (inventory.count or 0) - len(gpus))
        if (self._hardware, gpus, nameless) != self._made_from:
            self._made_from = self._hardware, gpus, nameless
            machine = replace(
                self._hardware, gpus=tuple(sorted(gpus, key=lambda gpu: gpu.index)), nameless=nameless
            )
            machine = replace(machine, numa=tuple(self._with_reserve(node, machine) for node in machine.numa))
            self._machine = self._machine if machine == self._machine else machine
        return self._machine

    def _refresh(self) -> DeviceInventory:
        """Returns the inventory that `_hardware` describes."""
        inventory, now = self._source.inventory, self._clock()
        if inventory is not self._described or now - self._read_at >= _REREAD_SECONDS:
            self._described, self._read_at = inventory, now
            self._nodes = read_numa_nodes(self._settings.sys_root)
            self._hardware = self._describe(inventory)
            self._source.expects_more = bool(self._hardware.missing and self._hardware.missing.count)
        return inventory

    def warnings(self) -> Iterator[str]:
        inventory = self._source.inventory
        if inventory.error:
            yield f"{inventory.error}. No GPU is advertised. If there is none, set --gpu-backend=none."
        elif not inventory.complete:
            yield "NVML has not answered for every GPU yet. A GPU is not advertised until it does."
        named = {gpu.index for gpu in self._hardware.gpus}
        for index, reason in inventory.unreadable.items():
            if index not in named:
                yield f"GPU {index} cannot be read: {reason}. The other GPUs are not affected."
        if (missing := self._hardware.missing) and missing.count and not inventory.error:
            yield f"{missing.describe()} Run 'nearfit doctor'."
        if problem := driver_problem(inventory.driver):
            yield f"{problem} {UPGRADE_DRIVER}"
        # One list may serve many nodes, so another node's UUID is no fault.
        if others := [entry for entry in self._unmatched_entries() if not entry.isdigit()]:
            more = f" and {len(others) - 1} more" if len(others) > 1 else ""
            uuid = quote(f"GPU{others[0].removeprefix('gpu')}")
            yield f"--whole-gpus names {uuid}{more}, which this node does not have and ignores."
        yield from self._holds.warnings()
        if indexes := [gpu.index for gpu in self._hardware.gpus if self._misses_xids(gpu.uuid)]:
            yield f"NVML does not pass on the Xids of GPU {join_ids(indexes)}, so its errors may be missed."

    def _misses_xids(self, uuid: GpuUuid) -> bool:
        reading = self._source.readings.get(uuid)
        return reading is not None and reading.failures.get("xids") == FAILED

    def unmatched_selection(self) -> str:
        """Returns an error message if --whole-gpus has an index that no GPU has."""
        if not (unknown := [entry for entry in self._unmatched_entries() if entry.isdigit()]):
            return ""
        return (
            f"--whole-gpus names {quote(unknown[0])}, which is not one of this node's "
            f"{self._source.inventory.count} GPUs. Use the indexes or UUIDs that 'nvidia-smi -L' lists."
        )

    def _unmatched_entries(self) -> list[str]:
        """It is empty until every GPU is known."""
        if not self._settings.whole_gpus.entries:
            return []
        inventory = self._refresh()
        # The flag may name a missing GPU, which must not keep the others from being advertised.
        if not inventory.complete or inventory.unreadable or self._source.expects_more:
            return []
        known = {text for d in inventory.devices.values() for text in (str(d.index), d.uuid.lower())}
        return sorted(self._settings.whole_gpus.entries - known)

    def _describe(self, inventory: DeviceInventory) -> Machine:
        gpus = tuple(self._gpu(device) for device in inventory.devices.values())
        complete = inventory.complete and not inventory.unreadable
        missing = None
        if self._settings.gpu_backend == "nvml":
            missing = find_missing(inventory, read_nvidia_gpus(self._settings.sys_root))
        return Machine(gpus, self._nodes, _links(inventory), complete, missing=missing)

    def _with_reserve(self, node: NumaNode, machine: Machine) -> NumaNode:
        # A GPU with unified memory takes its slices from host memory, which must not be allocated twice.
        unified = sum(
            gpu.allocatable
            for gpu in machine.gpus
            if gpu.memory is None and machine.local_node[gpu.uuid] in (node.id, None)
        )
        reserved = self._settings.reserved_memory.on(node.id) + unified if node.has_host_memory else 0
        return replace(node, reserved=min(reserved, max(0, node.total - node.hugepages)))

    def _gpu(self, device: Device) -> Gpu:
        size = self._settings.unified_gpu_memory if device.memory is None else device.memory - device.reserved
        allocatable = max(0, size) // GIB * GIB
        pool = self._pool(device.index, device.uuid, allocatable)
        return Gpu(
            device.uuid,
            device.index,
            device.memory,
            0 if device.mig else allocatable,
            self._numa_of(device),
            Pool.NONE if device.mig else pool,
            device.name,
            device.minor,
            cordoned="it is in MIG mode" if device.mig else "",
            memory_node=None if device.memory_node is None else NumaId(device.memory_node),
            bus_id=device.bus_id,
        )

    def _pool(self, index: int, uuid: GpuUuid, allocatable: int) -> Pool:
        if self._settings.whole_gpus.has(index, uuid) or not allocatable:
            return Pool.WHOLE
        return Pool.AUTO if self._settings.whole_gpus.auto else Pool.SLICES

    def _numa_of(self, device: Device) -> NumaId | None:
        node = pci_numa_node(self._settings.sys_root, device.bus_id)
        if node in {known.id for known in self._nodes}:
            return node
        # An affinity for several nodes does not identify one. Nodes without CPUs are the GPU's own memory.
        near = [known.id for known in self._nodes if known.cpus and known.id in device.near_nodes]
        return near[0] if len(near) == 1 else None

    def _with_health(self, gpu: Gpu, faults: Mapping[GpuUuid, str], now: float) -> Gpu:
        if gpu.uuid in faults:
            return replace(gpu, fault=faults[gpu.uuid], incident=self._health.incident(gpu.uuid))
        reading = self._source.readings.get(gpu.uuid)
        timeout = _READING_TIMEOUT + self._source.interval
        if reading is None:
            return replace(gpu, cordoned=gpu.cordoned or "NVML has not read it yet")
        if now - reading.taken > timeout:
            return replace(gpu, cordoned=f"NVML has not answered for it in over {timeout:g} s")
        return gpu

    def _missing(
        self, inventory: DeviceInventory, faults: Mapping[GpuUuid, str], state: NodeState
    ) -> Iterator[Gpu]:
        is_starting = inventory.count is None and not inventory.error
        for gpu in state.machine.gpus:
            if gpu.uuid in self._hardware.gpu:
                continue
            gone = replace(
                gpu,
                pool=self._pool(gpu.index, gpu.uuid, gpu.allocatable),
                cordoned="",
                listed=False,
                incident=self._health.incident(gpu.uuid),
            )
            if gpu.index in inventory.unreadable:
                yield replace(gone, fault=inventory.unreadable[gpu.index])
            elif not (is_starting or state.load(gpu.uuid).tenants) and (
                inventory.complete or gpu.uuid not in faults
            ):
                continue
            elif inventory.complete:
                yield replace(gone, fault="the driver no longer lists it")
            else:
                yield replace(gone, fault=faults.get(gpu.uuid, ""), cordoned="NVML has not answered for it")


def missing_driver(inventory: DeviceInventory, sys_root: Path) -> list[str]:
    """Returns why the driver is not ready, if the node needs one.

    A node needs no driver if it has no GPU, or if all its GPUs are passed through to virtual machines.
    """
    if inventory.count is not None or all(gpu.passed_through for gpu in read_nvidia_gpus(sys_root)):
        return []
    return [inventory.error or "NVML has not answered yet"]


def _links(inventory: DeviceInventory) -> Links:
    links: dict[GpuUuid, dict[GpuUuid, int]] = {device.uuid: {} for device in inventory.devices.values()}
    for a, b in combinations(sorted(inventory.devices.values(), key=lambda device: device.index), 2):
        direct = min(a.nvlinks.count(b.bus_id), b.nvlinks.count(a.bus_id))
        switched = min(a.switch_links, b.switch_links)
        score = pair_score(inventory.pcie_levels.get((a.index, b.index)), direct + switched)
        links[a.uuid][b.uuid] = links[b.uuid][a.uuid] = score
    return links
