"""Names for the values that cross layers, and how amounts are written."""

import re
from collections.abc import Iterable
from itertools import groupby
from typing import NewType

from nearfit.model.errors import NearfitError, quote

GpuUuid = NewType("GpuUuid", str)
NumaId = NewType("NumaId", int)
PodUid = NewType("PodUid", str)

MIB = 1 << 20
GIB = 1 << 30
LARGEST_QUANTITY = 1 << 60
WHOLE_PERCENT = 100
LARGEST_XID = 999
"""The driver's code for an error that it cannot name."""

_RANGE = re.compile(r"([0-9]{1,5})(?:-([0-9]{1,5}))?")
_MOST_IDS = 65_536


def in_gib(size: int) -> str:
    """A size in GiB, without the unit. It rounds down, so a shortfall never reads as enough."""
    whole, tenths = divmod(size * 10 // GIB, 10)
    return f"{whole}.{tenths}" if tenths else str(whole)


def parse_id_list(text: str) -> frozenset[int]:
    """The kernel's form for sets of CPUs and NUMA nodes, such as `0-5,24`."""
    ids: list[int] = []
    for part in filter(None, text.strip(" \t\r\n\0").split(",")):
        match = _RANGE.fullmatch(part.strip())
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span or len(ids) + len(span) > _MOST_IDS:
            raise NearfitError(f"{quote(text)} is not a list such as 0-5,24 of at most {_MOST_IDS} ids")
        ids += span
    return frozenset(ids)


def join_ids(ids: Iterable[int]) -> str:
    return ",".join(map(str, sorted(ids)))


def as_ranges(ids: Iterable[int]) -> str:
    """As the kernel writes them: `0-1,3`."""
    runs = ([id_ for _, id_ in run] for _, run in groupby(enumerate(sorted(ids)), lambda at: at[1] - at[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
