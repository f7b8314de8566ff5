"""The node where the least GPU is lost to pods yet to come, judged by those that came before.

GPU is lost as a remainder that no slice will fit, and where a node lacks the CPU or memory to feed it.
"""

import numpy as np

from nearfit.model.request import ContainerRequest
from nearfit.model.units import GIB, WHOLE_PERCENT
from nearfit.scheduler.framework.plugin import Cycle, Scorer
from nearfit.scheduler.framework.table import Mask, Numbers

_NO_ROOM = np.float32(1e9)
# Among equals, the fuller node, which keeps empty ones for large pods.
_FOR_BEST_FIT = 1e-4


class LeastFragmentation(Scorer):
    least_range = 0.1

    def score(self, cycle: Cycle, feasible: Mask) -> Numbers:
        table, pod, mix = cycle.table, cycle.pod, cycle.mix
        mix.work_out(int(table.unit.max()))
        lost = _lost(cycle, table.free, table.usable) * table.shared
        before = lost.sum(axis=0) / table.unit
        rise, taken = np.zeros_like(before), np.zeros_like(before)
        for ask in cycle.request.slices if cycle.request else ():
            rises = cycle.state[self.name, ask] = _rises(cycle, ask, lost)
            rises = np.where(cycle.room[ask], rises, _NO_ROOM)
            rise += (rises.min(axis=0) if ask.gpus == 1 else _least(rises, ask.gpus)) / table.unit
            taken += ask.gpus * (ask.gpu_memory // GIB) / table.unit
        useful = table.gpus_free - before
        unfed = _unfed(cycle, useful - taken - rise, table.cpu - pod.cpu, table.memory - pod.memory)
        return _unfed(cycle, useful, table.cpu, table.memory) - unfed - rise - _FOR_BEST_FIT * table.gpus_free

    def gpu_costs(self, cycle: Cycle, ask: ContainerRequest, column: int) -> Numbers:
        return cycle.state[self.name, ask][:, column] + _FOR_BEST_FIT * cycle.table.free[:, column]


def _lost(cycle: Cycle, free: Numbers, usable: Numbers) -> Numbers:
    return cycle.mix.leftover.take(usable, mode="clip") + (free - usable).astype(np.float32)


def _rises(cycle: Cycle, ask: ContainerRequest, lost: Numbers) -> Numbers:
    """In GiB, for each GPU if it took the slice."""
    table = cycle.table
    free = table.free - ask.gpu_memory // GIB
    usable = np.minimum(
        free, table.size * (table.percent - ask.percent) // WHOLE_PERCENT if ask.percent else table.usable
    )
    return _lost(cycle, free, usable) - lost


def _least(rises: Numbers, count: int) -> Numbers:
    """The sum of so many of each column's smallest. Sorting thousands of short columns is slower."""
    smallest = [np.full_like(rises[0], _NO_ROOM) for _ in range(min(count, len(rises)))]
    for row in rises:
        larger = row
        for at, kept in enumerate(smallest):
            smallest[at], larger = np.minimum(kept, larger), np.maximum(kept, larger)
    return np.sum(smallest, axis=0)


def _unfed(cycle: Cycle, gpus: Numbers, cpu: Numbers, memory: Numbers) -> Numbers:
    fed = gpus
    for free, each in ((cpu, cycle.mix.cpu_per_gpu), (memory, cycle.mix.memory_per_gpu)):
        fed = np.minimum(fed, free.clip(0) / each) if each else fed
    return gpus - fed
