"""Prefers the node where the pod wastes the least GPU capacity, judging by the requests seen so far.

Capacity is wasted as a remainder that no slice will fit, and where a node lacks the CPU or memory to use it.
"""

import numpy as np

from nearfit.model.request import ContainerRequest
from nearfit.model.units import GIB, WHOLE_PERCENT
from nearfit.scheduler.framework.node_table import Mask, Numbers
from nearfit.scheduler.framework.plugin import CycleContext, Scorer

_NO_FIT = np.float32(1e9)
# A tie goes to the fuller node, which keeps empty nodes for large pods.
_FOR_BEST_FIT = 1e-4


class LeastFragmentation(Scorer):
    least_range = 0.1

    def score(self, context: CycleContext, feasible: Mask) -> Numbers:
        table, pod, histogram = context.table, context.pod, context.histogram
        histogram.update(int(table.largest_gpu.max()))
        lost = _lost(context, table.free, table.usable) * table.shared
        before = lost.sum(axis=0) / table.largest_gpu
        rise, taken = np.zeros_like(before), np.zeros_like(before)
        for gpu_slice in context.request.slices if context.request else ():
            rises = context.state[self.name, gpu_slice] = _rises(context, gpu_slice, lost)
            rises = np.where(context.fitting_gpus[gpu_slice], rises, _NO_FIT)
            rise += (
                rises.min(axis=0) if gpu_slice.gpus == 1 else _least(rises, gpu_slice.gpus)
            ) / table.largest_gpu
            taken += gpu_slice.gpus * (gpu_slice.gpu_memory // GIB) / table.largest_gpu
        useful = table.gpus_free - before
        stranded = _stranded(context, useful - taken - rise, table.cpu - pod.cpu, table.memory - pod.memory)
        return (
            _stranded(context, useful, table.cpu, table.memory)
            - stranded
            - rise
            - _FOR_BEST_FIT * table.gpus_free
        )

    def gpu_costs(self, context: CycleContext, gpu_slice: ContainerRequest, column: int) -> Numbers:
        return context.state[self.name, gpu_slice][:, column] + _FOR_BEST_FIT * context.table.free[:, column]


def _lost(context: CycleContext, free: Numbers, usable: Numbers) -> Numbers:
    return context.histogram.leftover.take(usable, mode="clip") + (free - usable).astype(np.float32)


def _rises(context: CycleContext, gpu_slice: ContainerRequest, lost: Numbers) -> Numbers:
    """For each GPU, how many more GiB would be wasted if it took the slice."""
    table = context.table
    free = table.free - gpu_slice.gpu_memory // GIB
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
