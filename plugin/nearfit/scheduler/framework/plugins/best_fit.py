"""The baseline of the openb trace's paper, whose published figure checks the simulator."""

import numpy as np

from nearfit.scheduler.framework.node_table import Mask, Numbers
from nearfit.scheduler.framework.plugin import BEST_SCORE, CycleContext, Scorer


class BestFit(Scorer):
    def score(self, context: CycleContext, feasible: Mask) -> Numbers:
        """Prefers the node with the least CPU and GPU left, as fractions of the largest node's."""
        table = context.table
        cpu = (table.cpu - context.pod.cpu) / max(1, table.cpu_total.max())
        gpu = (table.free.sum(axis=0) - context.gib_taken()) / max(1, table.size.sum(axis=0).max())
        return np.floor(BEST_SCORE * (1 - (cpu + gpu) / 2))

    def normalize(self, scores: Numbers) -> Numbers:
        return scores.clip(0, BEST_SCORE)
