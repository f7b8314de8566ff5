"""The allocation: the one record of what a pod holds, whichever API asked for it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, NewType

from nearfit.model.concurrency import ConcurrencyGroups, covering
from nearfit.model.qrm import Entries, holder
from nearfit.model.units import WHOLE_PERCENT, GpuUuid, NumaId, PodUid

Source = NewType("Source", str)
"""Who made an allocation, and alone may end it. A new front end names its own."""

SLICES = Source("slices")
"""The counted `nearfit.io/` resources, which the fit rule places."""
WHOLE_GPUS = Source("whole-gpus")
"""`nvidia.com/gpu`, whose GPUs the kubelet chooses."""
QRM = Source("QRM")


class Owner(NamedTuple):
    source: Source
    uid: PodUid


class Load(NamedTuple):
    """How much of one GPU is taken."""

    memory: int = 0
    percent: int = 0
    tenants: int = 0
    exclusive: bool = False

    @classmethod
    def of_slice(cls, memory: int, percent: int) -> "Load":
        return cls(memory, percent, 1, percent >= WHOLE_PERCENT)

    @classmethod
    def total(cls, loads: Iterable["Load"]) -> "Load":
        memory, percent, tenants, exclusive = zip(IDLE, *loads, strict=True)
        return cls(sum(memory), sum(percent), sum(tenants), any(exclusive))

    def plus(self, other: "Load") -> "Load":
        return Load(
            self.memory + other.memory,
            self.percent + other.percent,
            self.tenants + other.tenants,
            self.exclusive or other.exclusive,
        )

    def within(self, allocatable: int) -> bool:
        shared_wrongly = self.exclusive and self.tenants > 1
        return self.memory <= allocatable and self.percent <= WHOLE_PERCENT and not shared_wrongly


IDLE = Load()


def gpu_share(memory: float, percent: float, gpu_size: float) -> float:
    """How much of a GPU a slice counts as: the larger of its two parts. A size of 0 means unknown."""
    return max(memory / gpu_size if gpu_size else 0, percent / WHOLE_PERCENT)


def group_loads(slices: Mapping[str, Load], concurrency_groups: ConcurrencyGroups) -> Iterator[Load]:
    """What one pod's slices, keyed by container, put on one GPU in each concurrency group."""
    for group in concurrency_groups:
        total = IDLE
        for container, load in slices.items():
            if container in group:
                total = total.plus(load)
        yield total


def peak(loads: Iterable[Load]) -> Load:
    return Load(*map(max, zip(IDLE, *loads, strict=True)))


@dataclass(frozen=True, slots=True)
class DeviceShare:
    """One container's GPUs. The amounts are for each of them."""

    container: str
    gpus: tuple[GpuUuid, ...]
    memory: int
    percent: int
    whole: bool = False
    """The container has all of each GPU, however large that turns out to be."""

    @classmethod
    def of_whole(cls, container: str, gpus: Iterable[GpuUuid]) -> "DeviceShare":
        return cls(container, tuple(gpus), 0, WHOLE_PERCENT, whole=True)


class ContainerGpu(NamedTuple):
    """One container's part of one GPU, as reports and limits need it."""

    source: Source
    pod: PodUid
    container: str
    gpu: GpuUuid
    memory: int
    percent: int
    whole: bool


@dataclass(frozen=True)
class Allocation:
    pod: PodUid
    devices: tuple[DeviceShare, ...] = ()
    numa: Mapping[NumaId, int] = field(default_factory=dict)
    """The bytes of host memory on each NUMA node."""
    concurrency_groups: ConcurrencyGroups = ()
    boot_id: str = ""
    """The last boot in which the pod was seen alive."""
    source: Source = SLICES
    exclusive_numa: bool = False
    """No other pod may have memory on its NUMA nodes. Format 1 stores this for QRM alone."""
    qrm: Entries = field(default_factory=dict)
    """What QRM's caller said of each container. Accounting never reads it."""

    def __post_init__(self) -> None:
        assert self.source == QRM or not self.exclusive_numa
        sliced = (share.container for share in self.devices if not share.whole)
        object.__setattr__(self, "concurrency_groups", covering(self.concurrency_groups, sliced))
        object.__setattr__(self, "devices", tuple(sorted(self.devices, key=lambda share: share.container)))

    @classmethod
    def of_qrm(cls, pod: PodUid, entries: Entries) -> "Allocation":
        if found := holder(entries):
            return cls(pod, numa=found[1].charges, source=QRM, exclusive_numa=found[1].exclusive, qrm=entries)
        return cls(pod, source=QRM, qrm=entries)

    @property
    def owner(self) -> Owner:
        return Owner(self.source, self.pod)

    @cached_property
    def loads(self) -> Mapping[GpuUuid, Load]:
        """The most that its slices take of each GPU at one time."""
        on_gpu: dict[GpuUuid, dict[str, Load]] = {}
        for share in self.devices:
            for uuid in () if share.whole else share.gpus:
                on_gpu.setdefault(uuid, {})[share.container] = Load.of_slice(share.memory, share.percent)
        return {uuid: peak(group_loads(slices, self.concurrency_groups)) for uuid, slices in on_gpu.items()}

    @cached_property
    def whole_gpus(self) -> tuple[GpuUuid, ...]:
        return tuple(uuid for share in self.devices if share.whole for uuid in share.gpus)

    @cached_property
    def sorted_groups(self) -> list[list[str]]:
        """Cached, because each write of the checkpoint needs every pod's."""
        return list(map(sorted, self.concurrency_groups))

    @cached_property
    def container_gpus(self) -> tuple[ContainerGpu, ...]:
        """A whole GPU has no memory here. `NodeState.container_gpus` fills it in."""
        return tuple(
            ContainerGpu(
                self.source, self.pod, share.container, uuid, share.memory, share.percent, share.whole
            )
            for share in self.devices
            for uuid in share.gpus
        )
