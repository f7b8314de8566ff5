"""Pack prefers the fullest node, and Spread the emptiest."""

import numpy as np

from nearfit.model.request import ContainerRequest
from nearfit.scheduler.framework.node_table import Mask, Numbers
from nearfit.scheduler.framework.plugin import CycleContext, Scorer


def _allocated_ratio(context: CycleContext) -> Numbers:
    table = context.table
    if context.request and context.request.slices:
        return 1 - table.gpus_free / np.maximum(table.gpus, 1)
    if context.pod.whole_gpus:
        return 1 - np.where(table.has_one_pool, table.gpus_free, table.whole) / np.maximum(
            table.whole_total, 1
        )
    return 1 - table.cpu / np.maximum(table.cpu_total, 1)


class Pack(Scorer):
    def score(self, context: CycleContext, feasible: Mask) -> Numbers:
        return _allocated_ratio(context)

    def gpu_costs(self, context: CycleContext, gpu_slice: ContainerRequest, column: int) -> Numbers:
        return context.table.free[:, column]


class Spread(Scorer):
    spares_idle_gpus = False

    def score(self, context: CycleContext, feasible: Mask) -> Numbers:
        return -_allocated_ratio(context)

    def gpu_costs(self, context: CycleContext, gpu_slice: ContainerRequest, column: int) -> Numbers:
        return -context.table.usable[:, column]
