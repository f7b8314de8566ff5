"""The probe's messages to its parent, one JSON object per line. The parent sends back the caps to set."""

import msgspec

from nearfit.host.gpus import Device, Reading, Xid

TRIAL_STATUS = 100
"""A trial probe exits with this status plus the number of GPUs that it could read."""


class ProbeConfig(msgspec.Struct):
    """The probe's configuration, which is its only argument."""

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
    """Each Xid, with the number of times that it was raised."""


Message = Driver | NoDriver | Device | Unreadable | Topology | Reading | XidEvents
