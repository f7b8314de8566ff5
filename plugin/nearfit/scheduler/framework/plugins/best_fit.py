"""The baseline of the openb trace's paper, whose published figure checks the simulator."""

import numpy as np

from nearfit.model.units import GIB
from nearfit.scheduler.framework.plugin import BEST_SCORE, Cycle, Scorer
from nearfit.scheduler.framework.table import Mask, Numbers


class BestFit(Scorer):
    def score(self, cycle: Cycle, feasible: Mask) -> Numbers:
        """The least CPU and GPU left, as parts of the largest node's."""
        table = cycle.table
        taken = sum(ask.gpus * ask.gpu_memory for ask in cycle.request.slices) // GIB if cycle.request else 0
        cpu = (table.cpu - cycle.pod.cpu) / max(1, table.cpu_total.max())
        gpu = (table.free.sum(axis=0) - taken) / max(1, table.size.sum(axis=0).max())
        return np.floor(BEST_SCORE * (1 - (cpu + gpu) / 2))

    def normalize(self, scores: Numbers) -> Numbers:
        return scores.clip(0, BEST_SCORE)
