"""Which GPUs a container gets whole. The node advises the kubelet by it, and the scheduler plans by it."""

from collections.abc import Sequence

from nearfit.model.machine import Machine, Pool
from nearfit.model.units import GpuUuid
from nearfit.placement.linked_sets import sparing_set
from nearfit.placement.links import best_set, least_linked_first


def choose_whole(
    machine: Machine, candidates: Sequence[GpuUuid], count: int, required: Sequence[GpuUuid] = ()
) -> tuple[GpuUuid, ...]:
    """It has fewer than `count` if the candidates are too few."""
    ranked = least_linked_first(machine.links, candidates)
    if count and any(gpu.pool is Pool.AUTO for gpu in machine.gpus):
        return sparing_set(machine.links, (), ranked, count, required)
    return best_set(machine.links, ranked, count, required)
