"""The kinds of limit that hold a container to its slice, and the rule for what counts as an overrun."""

from collections.abc import Hashable, Iterable, Mapping
from enum import StrEnum
from functools import cache
from typing import Generic, NamedTuple, TypeVar

import msgspec

from nearfit.model.allocation import ContainerGpu

_Key = TypeVar("_Key", bound=Hashable)


class Limit(StrEnum):
    """They are listed from the weakest to the strongest."""

    NONE = "none"
    WATCHDOG = "watchdog"
    EVICTION = "eviction"
    MPS = "mps"
    DRIVER = "driver"
    DEVICE = "device"


class InForce(msgspec.Struct, frozen=True, cache_hash=True, gc=False):
    """Enforcers return constants, because the exporter asks about every container in every second."""

    memory: Limit = Limit.NONE
    compute: Limit = Limit.NONE


UNLIMITED = InForce()


class ShareSample(NamedTuple):
    """What one reading of a GPU says about a container's slice of it."""

    share: ContainerGpu
    caps: Mapping[str, int]
    """The memory caps that the driver was seen to hold, by cgroup."""
    all_mps: bool
    """The container has processes, and MPS lists them all."""
    is_measured: bool
    """The container's memory use in this reading can be believed."""


@cache
def strongest(found: tuple[InForce, ...]) -> InForce:
    order = list(Limit).index
    memory = max((f.memory for f in found), key=order, default=Limit.NONE)
    return InForce(memory, max((f.compute for f in found), key=order, default=Limit.NONE))


def weakest(found: Iterable[InForce]) -> InForce:
    """A container on several GPUs is only as limited as on the worst of them."""
    each, order = list(found), list(Limit).index
    return InForce(min((f.memory for f in each), key=order), min((f.compute for f in each), key=order))


class Excess(NamedTuple):
    since: float
    last: float


class OverrunDetector(Generic[_Key]):
    """An overrun is an excess seen in every sample for the whole grace. Any gap starts the count again."""

    def __init__(self, grace: float, longest_gap: float) -> None:
        self._grace = grace
        self._longest_gap = longest_gap
        self._excesses: dict[_Key, Excess] = {}

    def overruns(self, over: Mapping[_Key, float]) -> set[_Key]:
        """`over` has everything that is over its slice now, with the time of the sample that shows it."""
        excesses = {}
        for key, taken in over.items():
            known = self._excesses.get(key)
            unbroken = known is not None and taken - known.last <= self._longest_gap
            excesses[key] = Excess(known.since if known and unbroken else taken, taken)
        self._excesses = excesses
        # One sample is never enough, whatever the grace.
        return {
            key for key, (since, last) in excesses.items() if last > since and last - since >= self._grace
        }
