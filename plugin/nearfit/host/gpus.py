"""The values that a GPU backend reports. Reading them never calls the driver, so it cannot hang."""

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import msgspec

from nearfit.model.units import GpuUuid
from nearfit.runtime.tasks import TaskRunner

# These are the reasons why a query can fail.
UNSUPPORTED, FAILED, IMPOSSIBLE = "unsupported", "error", "impossible"

MOST_WATTS = 10_000
"""A power reading above this is impossible."""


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
    """The bus ID at the far end of each NVLink that leads to a GPU."""
    switch_links: int = 0
    memory_node: int | None = None
    """The NUMA node that is this GPU's own memory, as on GH200."""


class Process(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A process on a GPU. `busy`, `encoder` and `decoder` are percentages."""

    pid: int
    memory: int | None
    busy: int | None
    encoder: int | None = 0
    decoder: int | None = 0
    mps: bool = False


class Reading(msgspec.Struct, frozen=True, tag=True):
    uuid: GpuUuid
    taken: float
    """The time of the reading on the monotonic clock, which all processes share."""
    values: dict[str, float] = {}
    """Values in base units, by metric name. A value that the driver did not give is left out."""
    processes: tuple[Process, ...] | None = None
    failures: dict[str, str] = {}
    """Why each failed or incomplete query failed: unsupported, error or impossible."""
    caps: dict[str, int] = {}
    """The memory caps that were read back from the driver, by cgroup."""
    fault: str = ""
    lost: bool = False
    """Whether the fault lasts until the GPU is reset."""
    took: float = 0

    @property
    def processes_reliable(self) -> bool:
        return self.processes is not None and "processes" not in self.failures


class Xid(msgspec.Struct, frozen=True):
    uuid: GpuUuid
    code: int


Caps = Mapping[GpuUuid, Mapping[str, int]]
"""Memory caps in bytes, by GPU and cgroup."""


@dataclass(frozen=True, slots=True)
class DeviceInventory:
    """The GPUs that the driver lists."""

    count: int | None = None
    """The number of GPUs, or None until the driver has answered."""
    devices: Mapping[int, Device] = field(default_factory=dict)
    unreadable: Mapping[int, str] = field(default_factory=dict)
    pcie_levels: Mapping[tuple[int, int], int] = field(default_factory=dict)
    driver: str = ""
    error: str = ""
    excluded: tuple[str, ...] = ()
    """The bus IDs of the GPUs that the driver is configured to exclude."""

    @property
    def complete(self) -> bool:
        return self.count == len(self.devices) + len(self.unreadable)


class GpuSource:
    """The base of the GPU backends, which on its own reports no GPUs.

    Other threads read `inventory` and `readings`, so a backend replaces them and never changes them in place.
    """

    def __init__(self, interval: float) -> None:
        self.interval = interval
        self.inventory = DeviceInventory()
        self.readings: Mapping[GpuUuid, Reading] = {}
        self.xids: Mapping[Xid, int] = {}
        """How often each Xid was raised, with the most recent one last."""
        self.wanted_caps: Caps = {}
        """The caps to set, if the backend can. Its readings say which of them are in force."""
        self.expects_more = False
        """True while the PCI bus has GPUs that the inventory lacks, so that the backend keeps looking."""
        self.on_reading: Callable[[Reading], None] = lambda _: None
        self.settled = threading.Event()
        """This event is set once the first inventory has arrived or failed."""

    def start(self, tasks: TaskRunner) -> None:
        self._publish(DeviceInventory(count=0))

    def wait_until_read(self, timeout: float) -> bool:
        """Returns whether every GPU had a reading in time. A GPU is not advertised until it has one."""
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
