"""What a GPU backend reports. Nothing that reads these values can hang on the driver."""

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import msgspec

from nearfit.model.units import GpuUuid
from nearfit.runtime.tasks import TaskRunner

# Why a query fails.
UNSUPPORTED, FAILED, IMPOSSIBLE = "unsupported", "error", "impossible"

MOST_WATTS = 10_000
"""A reading above this is impossible."""


class Device(msgspec.Struct, frozen=True, tag=True):
    index: int
    uuid: GpuUuid
    name: str
    memory: int | None
    reserved: int = 0
    minor: int | None = None
    bus_id: str = ""
    near_nodes: tuple[int, ...] = ()
    mig: bool = False
    nvlinks: tuple[str, ...] = ()
    """The bus id at the far end of each link to a GPU."""
    switch_links: int = 0
    memory_node: int | None = None
    """The NUMA node that is this GPU's own memory, as on GH200."""


class Process(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Its shares are in percent."""

    pid: int
    memory: int | None
    busy: int | None
    encoder: int | None = 0
    decoder: int | None = 0
    mps: bool = False


class Reading(msgspec.Struct, frozen=True, tag=True):
    uuid: GpuUuid
    taken: float
    """By the monotonic clock, which all processes share."""
    values: dict[str, float] = {}
    """In base units, by their metrics' names. One that the driver did not give is left out."""
    processes: tuple[Process, ...] | None = None
    failures: dict[str, str] = {}
    """Why each query gave nothing, or less than it should: unsupported, error or impossible."""
    caps: dict[str, int] = {}
    """The memory caps that the driver was seen to hold, by cgroup."""
    fault: str = ""
    lost: bool = False
    """The fault is one that only a reset ends."""
    took: float = 0

    @property
    def processes_reliable(self) -> bool:
        return self.processes is not None and "processes" not in self.failures


class Xid(msgspec.Struct, frozen=True):
    uuid: GpuUuid
    code: int


Caps = Mapping[GpuUuid, Mapping[str, int]]
"""Bytes, by GPU and cgroup."""


@dataclass(frozen=True, slots=True)
class DeviceInventory:
    """Which GPUs there are."""

    count: int | None = None
    """None until the driver has answered."""
    devices: Mapping[int, Device] = field(default_factory=dict)
    unreadable: Mapping[int, str] = field(default_factory=dict)
    pcie_levels: Mapping[tuple[int, int], int] = field(default_factory=dict)
    driver: str = ""
    error: str = ""
    excluded: tuple[str, ...] = ()
    """The bus ids of GPUs that the driver was told to leave out."""

    @property
    def complete(self) -> bool:
        return self.count == len(self.devices) + len(self.unreadable)


class GpuSource:
    """A node with no GPUs. Backends extend it, and replace `census` and `readings` whole."""

    def __init__(self, interval: float) -> None:
        self.interval = interval
        self.inventory = DeviceInventory()
        self.readings: Mapping[GpuUuid, Reading] = {}
        self.xids: Mapping[Xid, int] = {}
        """How often each was raised, the latest last."""
        self.wanted_caps: Caps = {}
        """A backend that can set these does, and its readings say which hold."""
        self.expects_more = False
        """Set while the PCI bus has GPUs that the census lacks. A backend then keeps looking for them."""
        self.on_reading: Callable[[Reading], None] = lambda _: None
        self.settled = threading.Event()
        """Set once the first census is in, or has failed."""

    def start(self, tasks: TaskRunner) -> None:
        self._publish(DeviceInventory(count=0))

    def wait_until_read(self, timeout: float) -> bool:
        """Whether each GPU of the first census got a reading in time. None is offered without one."""
        deadline = time.monotonic() + timeout
        if not self.settled.wait(timeout):
            return False
        while any(d.uuid not in self.readings for d in self.inventory.devices.values()):
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.002)
        return True

    def _publish(self, inventory: DeviceInventory) -> None:
        self.inventory = inventory
        self.settled.set()

    def _record(self, reading: Reading) -> None:
        self.readings = {**self.readings, reading.uuid: reading}
        self.on_reading(reading)
