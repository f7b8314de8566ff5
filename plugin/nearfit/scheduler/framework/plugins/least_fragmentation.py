"""Prefers the node where the pod wastes the least GPU capacity, judging by the requests seen so far.

Capacity is wasted as a remainder that no slice will fit, and where a node lacks the CPU or memory to use it.
On nodes with one pool, it also costs something to slice an idle GPU, and to break a set of idle GPUs.
"""

import numpy as np

from nearfit.formats.annotation import MOST_GPUS
from nearfit.model.request import ContainerRequest
from nearfit.model.units import WHOLE_PERCENT
from nearfit.scheduler.framework.node_table import Mask, Numbers
from nearfit.scheduler.framework.plugin import CycleContext, Scorer

_NO_FIT = np.float32(1e9)
# A tie goes to the fuller node, which keeps empty nodes for large pods.
_FOR_BEST_FIT = 1e-4
# These two costs are in GPUs, as the waste is.
_FOR_SLICING_AN_IDLE_GPU = 1.0
_FOR_EACH_GPU_OF_A_BROKEN_SET = 0.01
_SET_SIZES = (2, 4, 8)
_COUNTS = MOST_GPUS + 1
_LARGEST_SET_BROKEN = np.array(
    [
        max([0, *(size for size in _SET_SIZES if (idle - taken) // size < idle // size)])
        for taken in range(_COUNTS)
        for idle in range(_COUNTS)
    ],
    np.float32,
)
"""By the idle GPUs that are taken and that there were, the largest job of which one fewer then fits."""


class LeastFragmentation(Scorer):
    least_range = 0.1

    def score(self, context: CycleContext, feasible: Mask) -> Numbers:
        table, pod, histogram = context.table, context.pod, context.histogram
        histogram.update(int(table.largest_gpu.max()))
        lost = _lost(context, table.free, table.usable) * table.shared
        before = lost.sum(axis=0) / table.largest_gpu
        rise, taken = np.zeros_like(before), context.gib_taken() / table.largest_gpu
        newly_sliced, any_pool = np.zeros(len(table), np.int16), table.has_one_pool.any()
        for gpu_slice in context.request.slices if context.request else ():
            rises = context.state[self.name, gpu_slice] = _rises(context, gpu_slice, lost)
            fitting = context.fitting_gpus[gpu_slice]
            if any_pool:
                in_use = fitting & ~table.idle
                lacking = np.maximum(min(gpu_slice.gpus, MOST_GPUS) - in_use.sum(axis=0, dtype=np.int8), 0)
                fitting, newly_sliced = in_use | (fitting & (lacking > 0)), newly_sliced + lacking
            rises = np.where(fitting, rises, _NO_FIT)
            rise += (
                rises.min(axis=0) if gpu_slice.gpus == 1 else _least(rises, gpu_slice.gpus)
            ) / table.largest_gpu
        useful = table.gpus_free - before
        stranded = _stranded(context, useful - taken - rise, table.cpu - pod.cpu, table.memory - pod.memory)
        free = (
            np.where(table.has_one_pool, table.gpus_free, table.whole) if pod.whole_gpus else table.gpus_free
        )
        score = _stranded(context, useful, table.cpu, table.memory) - stranded - rise - _FOR_BEST_FIT * free
        return score - _for_idle_gpus(context, newly_sliced) if any_pool and pod.limits else score

    def gpu_costs(self, context: CycleContext, gpu_slice: ContainerRequest, column: int) -> Numbers:
        return context.state[self.name, gpu_slice][:, column] + _FOR_BEST_FIT * context.table.free[:, column]


def _for_idle_gpus(context: CycleContext, newly_sliced: Numbers) -> Numbers:
    table, taken = context.table, newly_sliced + min(context.pod.whole_gpus, MOST_GPUS)
    broken = _LARGEST_SET_BROKEN.take(taken * _COUNTS + table.whole, mode="clip")
    cost = np.float32(_FOR_SLICING_AN_IDLE_GPU) * newly_sliced + _FOR_EACH_GPU_OF_A_BROKEN_SET * broken
    return cost * table.has_one_pool


def _lost(context: CycleContext, free: Numbers, usable: Numbers) -> Numbers:
    return context.histogram.leftover.take(usable, mode="clip") + (free - usable).astype(np.float32)


def _rises(context: CycleContext, gpu_slice: ContainerRequest, lost: Numbers) -> Numbers:
    """For each GPU, how many more GiB would be wasted if it took the slice."""
    table = context.table
    free = table.free - table.gib_for(gpu_slice)
    usable = np.minimum(
        free,
        table.size * (table.percent - gpu_slice.percent) // WHOLE_PERCENT
        if gpu_slice.percent
        else table.usable,
    )
    return _lost(context, free, usable) - lost


def _least(rises: Numbers, count: int) -> Numbers:
    """Sums the `count` smallest values of each column. Sorting thousands of short columns is slower."""
    smallest = [np.full_like(rises[0], _NO_FIT) for _ in range(min(count, len(rises)))]
    for row in rises:
        larger = row
        for at, kept in enumerate(smallest):
            smallest[at], larger = np.minimum(kept, larger), np.maximum(kept, larger)
    return np.sum(smallest, axis=0)


def _stranded(context: CycleContext, gpus: Numbers, cpu: Numbers, memory: Numbers) -> Numbers:
    fed = gpus
    for free, each in ((cpu, context.histogram.cpu_per_gpu), (memory, context.histogram.memory_per_gpu)):
        fed = np.minimum(fed, free.clip(0) / each) if each else fed
    return gpus - fed
