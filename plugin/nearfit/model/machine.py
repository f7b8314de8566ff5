"""What a node has: GPUs, NUMA nodes and the links between them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property

from nearfit.model.units import GpuUuid, NumaId

Links = Mapping[GpuUuid, Mapping[GpuUuid, int]]
"""A symmetric score for each pair. A pair that is left out scores 0."""

CORDONED = "cordoned"
"""The reason for an operator's cordon. The status, the checkpoint and the node's annotation show it."""

_AND = ", and "
_FARTHEST = 255


class Pool(StrEnum):
    SLICES = "slices"
    WHOLE = "whole"
    NONE = "none"
    AUTO = "auto"
    """While it is idle, it serves whichever request comes first. `NodeState.pool` says how to report it."""


@dataclass(frozen=True, slots=True)
class Gpu:
    uuid: GpuUuid
    index: int
    memory: int | None
    """None on a GPU that shares the host's memory."""
    allocatable: int
    numa: NumaId | None = None
    pool: Pool = Pool.SLICES
    name: str = ""
    minor: int | None = None
    fault: str = ""
    """Why the GPU is unhealthy. Its existing allocations are unusable too."""
    cordoned: str = ""
    """Why the GPU takes no new allocation, although its existing ones are fine."""
    listed: bool = True
    """False for one that the driver does not report now, and that we only remember."""
    incident: str = ""
    """The error whose quiet period is running. A more serious fault may hide it in `fault`."""
    memory_node: NumaId | None = None
    """The NUMA node that is this GPU's own memory, as on GH200. CUDA fails in a cpuset without it."""
    bus_id: str = ""
    """Its PCI address as NVML spells it. Empty if that is not known."""

    @property
    def may_have_memory_node(self) -> bool:
        """NVML cannot name a Grace Hopper's node before R550."""
        return self.memory_node is not None or "GH200" in self.name

    @property
    def can_be_sliced(self) -> bool:
        return self.pool is Pool.AUTO or self.pool is Pool.SLICES

    @property
    def can_be_whole(self) -> bool:
        return self.pool is Pool.AUTO or self.pool is Pool.WHOLE

    @property
    def is_cordoned_by_operator(self) -> bool:
        return self.cordoned.partition(_AND)[0] == CORDONED

    @property
    def other_cordon(self) -> str:
        """The reason in `cordoned` that is not an operator's."""
        return self.cordoned.partition(_AND)[2] if self.is_cordoned_by_operator else self.cordoned

    @property
    def unavailable(self) -> str:
        return self.fault or (CORDONED if self.is_cordoned_by_operator else self.cordoned)

    def with_cordons(self, reasons: Sequence[str]) -> "Gpu":
        """Keeps an operator's cordon, and the first other reason."""
        other = next((reason for reason in (*reasons, self.cordoned) if reason not in ("", CORDONED)), "")
        cordoned = _AND.join(filter(None, (CORDONED if CORDONED in reasons else "", other)))
        return self if cordoned == self.cordoned else replace(self, cordoned=cordoned)


@dataclass(frozen=True, slots=True)
class NumaNode:
    id: NumaId
    total: int
    cpus: frozenset[int]
    hugepages: int = 0
    reserved: int = 0
    distances: Mapping[NumaId, int] = field(default_factory=dict)
    socket: int = 0

    @property
    def has_host_memory(self) -> bool:
        # A node with no CPUs holds a device's memory: on Grace systems, the GPUs' own.
        return self.total > 0 and bool(self.cpus)

    @property
    def allocatable(self) -> int:
        return max(0, self.total - self.hugepages - self.reserved) if self.has_host_memory else 0

    def distance(self, other: NumaId) -> int:
        return 0 if other == self.id else self.distances.get(other, _FARTHEST)


@dataclass(frozen=True, slots=True)
class MissingGpus:
    """GPUs that are on the PCI bus, but that the driver does not list."""

    count: int
    addresses: tuple[str, ...]
    """There are more than `count` if some belong to GPUs that the driver counts but cannot read."""

    def describe(self) -> str:
        subject = "1 GPU on the PCI bus is" if self.count == 1 else f"{self.count} GPUs on the PCI bus are"
        where = "at" if len(self.addresses) == self.count else "among"
        return f"{subject} missing from the driver, {where} {', '.join(self.addresses)}."


@dataclass(frozen=True)
class Machine:
    gpus: tuple[Gpu, ...] = ()
    numa: tuple[NumaNode, ...] = ()
    links: Links = field(default_factory=dict)
    complete: bool = True
    """False while it may have GPUs that the driver has not described."""
    nameless: int = 0
    """How many GPUs the driver has counted but not described."""
    missing: MissingGpus | None = None
    """None while NVML has yet to answer, and where the GPUs do not come from NVML."""

    @cached_property
    def gpu(self) -> Mapping[GpuUuid, Gpu]:
        return {gpu.uuid: gpu for gpu in self.gpus}

    @cached_property
    def node(self) -> Mapping[NumaId, NumaNode]:
        return {node.id: node for node in self.numa}

    @cached_property
    def local_node(self) -> Mapping[GpuUuid, NumaId | None]:
        """Where each GPU's pods get host memory: its own node, else the nearest that has any."""
        return {gpu.uuid: self._nearest_with_memory(gpu.numa) for gpu in self.gpus}

    def _nearest_with_memory(self, start: NumaId | None) -> NumaId | None:
        if start is None or start not in self.node:
            return None
        ids = sorted(node.id for node in self.numa if node.has_host_memory)
        return min(ids, key=self.node[start].distance, default=None)

    def lists(self, uuids: Iterable[GpuUuid]) -> bool:
        return all(uuid in self.gpu and self.gpu[uuid].listed for uuid in uuids)

    def is_local(self, gpu: Gpu) -> bool:
        return gpu.numa is not None and self.local_node[gpu.uuid] == gpu.numa

    def nodes_of(self, cpus: frozenset[int]) -> frozenset[NumaId]:
        return frozenset(node.id for node in self.numa if node.cpus & cpus)

    def assume_healthy(self) -> "Machine":
        """This machine with every GPU healthy and uncordoned."""
        return replace(self, gpus=tuple(replace(gpu, fault="", cordoned="") for gpu in self.gpus))
