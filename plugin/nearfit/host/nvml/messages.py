"""What the probe tells its parent: one JSON object on each line. The parent sends back the caps it wants."""

import msgspec

from nearfit.host.gpus import Device, Reading, Xid

TRIAL_STATUS = 100
"""A trial exits with this plus the number of GPUs that it could read."""


class ProbeConfig(msgspec.Struct):
    """The probe's one argument."""

    interval: float
    profiling: bool
    library: str
    """A copy of NVML to load if the loader finds none."""
    trial: bool


class Driver(msgspec.Struct, tag=True):
    version: str
    count: int
    excluded: tuple[str, ...] = ()


class NoDriver(msgspec.Struct, tag=True):
    reason: str


class Unreadable(msgspec.Struct, tag=True):
    index: int
    reason: str


class Topology(msgspec.Struct, tag=True):
    levels: list[tuple[int, int, int]]
    """Two GPUs' indexes, the lower first, and their PCIe level."""


class XidEvents(msgspec.Struct, tag=True):
    xids: list[tuple[Xid, int]]
    """Each with how often."""


Message = Driver | NoDriver | Device | Unreadable | Topology | Reading | XidEvents
