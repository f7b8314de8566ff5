"""Keeping NVLink sets of idle GPUs whole, so that later jobs for 2, 4 or 8 GPUs find theirs."""

from collections.abc import Iterable, Sequence

from nearfit.model.machine import Links
from nearfit.model.units import GpuUuid
from nearfit.placement.links import NVLINK, best_set, nvlinks


def links_broken(links: Links, uuid: GpuUuid, idle: Iterable[GpuUuid]) -> tuple[int, int]:
    """What taking this GPU costs the idle ones: their NVLinks to it, and their whole score with it."""
    row = links.get(uuid, {})
    scores = [row.get(other, 0) for other in idle]
    return sum([score // NVLINK for score in scores]), sum(scores)


def sparing_set(
    links: Links,
    in_use: Sequence[GpuUuid],
    idle: Sequence[GpuUuid],
    size: int,
    required: Sequence[GpuUuid] = (),
) -> tuple[GpuUuid, ...]:
    """A set with as many NVLinks as the best has, from the GPUs in use or else the smallest NVLink set.

    It gives up a shorter PCIe path for that. Earlier GPUs win ties.
    """
    best = best_set(links, [*in_use, *idle], size, required)
    sets = sorted(_nvlink_sets(links, idle), key=len)
    broken = [found for found in sets if len(found) < len(sets[-1])]
    for more in ([], *broken, *(sets[len(broken) :] if in_use else ())):
        some = [*in_use, *more]
        if len(some) >= size and set(some).issuperset(required):
            found = best_set(links, some, size, required)
            if nvlinks(links, found) >= nvlinks(links, best):
                return found
    return best


def _nvlink_sets(links: Links, gpus: Sequence[GpuUuid]) -> list[list[GpuUuid]]:
    """The groups that NVLink joins, directly or through others. They and their members keep their order."""
    left, sets = list(gpus), []
    while left:
        joined = [left.pop(0)]
        for uuid in joined:
            row = links.get(uuid, {})
            joined += [other for other in left if row.get(other, 0) >= NVLINK]
            left = [other for other in left if other not in joined]
        sets.append(sorted(joined, key=gpus.index))
    return sets
