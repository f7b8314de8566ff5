"""The fullest node first, or the emptiest."""

import numpy as np

from nearfit.model.request import ContainerRequest
from nearfit.scheduler.framework.plugin import Cycle, Scorer
from nearfit.scheduler.framework.table import Mask, Numbers


def _booked(cycle: Cycle) -> Numbers:
    table = cycle.table
    if cycle.request and cycle.request.slices:
        return 1 - table.gpus_free / np.maximum(table.gpus, 1)
    return 1 - table.cpu / np.maximum(table.cpu_total, 1)


class Pack(Scorer):
    def score(self, cycle: Cycle, feasible: Mask) -> Numbers:
        return _booked(cycle)

    def gpu_costs(self, cycle: Cycle, ask: ContainerRequest, column: int) -> Numbers:
        return cycle.table.free[:, column]


class Spread(Scorer):
    def score(self, cycle: Cycle, feasible: Mask) -> Numbers:
        return -_booked(cycle)

    def gpu_costs(self, cycle: Cycle, ask: ContainerRequest, column: int) -> Numbers:
        return -cycle.table.usable[:, column]
