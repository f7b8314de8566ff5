"""What a pod asks for, validated."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import TypeVar

from nearfit.model import names
from nearfit.model.allocation import SLICES, Source
from nearfit.model.concurrency import ConcurrencyGroups, covering
from nearfit.model.errors import NearfitError, closest, quote
from nearfit.model.machine import Gpu
from nearfit.model.plan import Plan, read_plan
from nearfit.model.units import GIB, MIB, WHOLE_PERCENT, GpuUuid, NumaId, PodUid

MOST_CONTAINERS = 64
MOST_ANNOTATIONS = 64
_LARGEST_AMOUNT = MIB - 1
_LONGEST_ANNOTATION = 8192

_Choice = TypeVar("_Choice", bound=StrEnum)


class InvalidRequest(NearfitError):
    """No node could serve the pod as it is written."""


class NumaPolicy(StrEnum):
    REQUIRED = "required"
    PREFERRED = "preferred"


class GpuPolicy(StrEnum):
    PACK = "pack"
    SPREAD = "spread"


@dataclass(frozen=True, slots=True)
class ContainerRequest:
    """One container's request. GPU amounts are for each of its GPUs."""

    container: str
    gpus: int = 0
    gpu_memory: int = 0
    """With 0 and a percent, the container gets that share of each GPU's memory."""
    percent: int = 0
    host_memory: int = 0

    def memory_on(self, gpu: Gpu) -> int:
        return self.gpu_memory or max(1, gpu.allocatable // GIB * self.percent // WHOLE_PERCENT) * GIB

    @classmethod
    def from_limits(cls, container: str, limits: Mapping[str, int]) -> "ContainerRequest":
        try:
            return cls(container, *_amounts(limits))
        except InvalidRequest as error:
            raise InvalidRequest(f"container {quote(container)}: {error}") from None


def asks_for_slice(resources: Container[str]) -> bool:
    return names.GPU_MEMORY in resources or names.GPU_PERCENT in resources


def asks_for_percent_alone(resources: Container[str]) -> bool:
    return names.GPU_PERCENT in resources and names.GPU_MEMORY not in resources


def _amounts(limits: Mapping[str, int]) -> tuple[int, int, int, int]:
    memory, percent, count, host = (_amount(name, limits.get(name, 0)) for name in names.COUNTED_RESOURCES)
    if not memory and not percent:
        if count:
            raise InvalidRequest(
                f"{names.GPU_COUNT} needs {names.GPU_MEMORY} beside it, or {names.GPU_PERCENT}. Add one."
            )
        return 0, 0, 0, host * GIB
    if limits.get(names.WHOLE_GPU):
        raise InvalidRequest(f"it asks for both a slice and {names.WHOLE_GPU}. Keep one of them.")
    needed = max(1, -(-percent // WHOLE_PERCENT))
    count = count or needed
    if count < needed:
        raise InvalidRequest(
            f"{names.GPU_PERCENT}: {percent} needs {needed} GPUs, but {names.GPU_COUNT} is {count}. "
            "Raise the count or lower the percent."
        )
    for name, total in ((names.GPU_MEMORY, memory), (names.GPU_PERCENT, percent)):
        if total % count:
            raise InvalidRequest(
                f"{name}: {total} does not divide among {count} GPUs. "
                f"Ask for a multiple of {count}, such as {total + -total % count}."
            )
    return count, memory // count * GIB, percent // count, host * GIB


def _amount(resource: str, amount: int) -> int:
    if 0 <= amount <= _LARGEST_AMOUNT:
        return amount
    if amount > 0 and resource.endswith("-gib"):
        meant = amount // 10**9 if amount % 10**9 == 0 else -(-amount // GIB)
        raise InvalidRequest(
            f"{resource} counts GiB, but {amount} looks like bytes. Write {meant}, with no unit."
        )
    raise InvalidRequest(f"{resource} is {amount}. Write a whole number from 0 to {_LARGEST_AMOUNT}.")


@dataclass(frozen=True, slots=True)
class PlacementOptions:
    """What the pod's annotations say."""

    numa_policy: NumaPolicy = NumaPolicy.REQUIRED
    gpu_policy: GpuPolicy = GpuPolicy.PACK
    only: frozenset[str] = frozenset()
    never: frozenset[str] = frozenset()
    plan: Plan | None = None

    def allows(self, uuid: GpuUuid) -> bool:
        key = uuid.lower()
        return key not in self.never and (not self.only or key in self.only)

    @classmethod
    def from_annotations(cls, annotations: Mapping[str, str]) -> "PlacementOptions":
        _refuse_misspelt_keys(annotations)
        return cls(
            _choice(annotations, names.NUMA_POLICY, NumaPolicy.REQUIRED),
            _choice(annotations, names.GPU_POLICY, GpuPolicy.PACK),
            *_uuid_lists(annotations.get(names.GPU_UUID, "")),
            read_plan(annotations[names.PLAN]) if names.PLAN in annotations else None,
        )


def _refuse_misspelt_keys(annotations: Mapping[str, str]) -> None:
    """Other keys under our prefix are accepted, because they may belong to a newer release."""
    known = [key.removeprefix(names.PREFIX) for key in names.ASKED_FOR]
    ours = [key for key in annotations if key.startswith(names.PREFIX)]
    if len(ours) > MOST_ANNOTATIONS:
        raise InvalidRequest(
            f"it has more than {MOST_ANNOTATIONS} annotations under {names.PREFIX}. Remove some."
        )
    for key in ours:
        word = key.removeprefix(names.PREFIX)
        if word not in known and (meant := closest(word, known, cutoff=0.8)):
            raise InvalidRequest(f"annotation {quote(key)} is unknown. Did you mean {names.PREFIX}{meant}?")


def _choice(annotations: Mapping[str, str], key: str, default: _Choice) -> _Choice:
    text = annotations.get(key, "").strip()
    choices = type(default)
    try:
        return choices(text.lower()) if text else default
    except ValueError:
        raise InvalidRequest(f"annotation {key} is {quote(text)}. Write {' or '.join(choices)}.") from None


def _uuid_lists(text: str) -> tuple[frozenset[str], frozenset[str]]:
    if len(text) > _LONGEST_ANNOTATION:
        raise InvalidRequest(
            f"annotation {names.GPU_UUID} is over {_LONGEST_ANNOTATION} characters. Shorten it."
        )
    only: set[str] = set()
    never: set[str] = set()
    for entry in filter(None, map(str.strip, text.split(","))):
        uuid = entry.removeprefix("!").strip().lower()
        if not uuid.startswith("gpu-") or not uuid.replace("-", "").isalnum():
            raise InvalidRequest(
                f"annotation {names.GPU_UUID} has {quote(entry)}, which is not a GPU's UUID. "
                "Write them as 'nearfit status -o json' does, with commas between them."
            )
        (never if entry.startswith("!") else only).add(uuid)
    return frozenset(only), frozenset(never)


@dataclass(frozen=True)
class PodRequest:
    pod: PodUid
    containers: tuple[ContainerRequest, ...]
    concurrency_groups: ConcurrencyGroups = ()
    """If this is empty, all the containers run together."""
    options: PlacementOptions = field(default_factory=PlacementOptions)
    whole_gpus: tuple[GpuUuid, ...] = ()
    """The whole GPUs that the kubelet has given the pod. Its memory goes near them too."""
    fixed_nodes: frozenset[NumaId] = frozenset()
    """Where the pod has already been pinned."""
    cpu_nodes: frozenset[NumaId] = frozenset()
    """Where the pod's exclusive CPUs are."""
    fixed_by: str = "the kubelet's Memory Manager"
    source: Source = SLICES

    def __post_init__(self) -> None:
        if len(self.containers) > MOST_CONTAINERS:
            raise InvalidRequest(
                f"{len(self.containers)} containers ask for nearfit's resources; "
                f"the limit is {MOST_CONTAINERS}. Split the pod."
            )
        object.__setattr__(
            self,
            "concurrency_groups",
            covering(self.concurrency_groups, (wanted.container for wanted in self.containers)),
        )

    @cached_property
    def slices(self) -> tuple[ContainerRequest, ...]:
        """The containers that ask for GPUs, hardest to place first."""
        containers = (wanted for wanted in self.containers if wanted.gpus)
        return tuple(sorted(containers, key=lambda a: (-a.gpus, -a.gpu_memory, -a.percent, a.container)))

    @property
    def most_gpus(self) -> int:
        """How many GPUs the pod has if no two of its containers share one."""
        return sum(wanted.gpus for wanted in self.containers) + len(self.whole_gpus)

    @cached_property
    def host_memory(self) -> int:
        sizes = {wanted.container: wanted.host_memory for wanted in self.containers}
        return max((sum(sizes[name] for name in group) for group in self.concurrency_groups), default=0)
