"""Fragmentation Gradient Descent (Weng et al., USENIX ATC 2023) as a plugin, to compare on other mixes."""

from collections import Counter

import numpy as np

from nearfit.scheduler.framework.plugin import Scorer
from nearfit.simulation.trace import MILLI, gpu_count, gpu_demand


def _shape(pod):
    return pod.cpu, gpu_count(pod), gpu_demand(pod) // max(1, gpu_count(pod))


class Fgd(Scorer):
    """An instance serves one run. Unlike nearfit's policy, it knows all the pods in advance."""

    spares_idle_gpus = False

    def __init__(self, pods):
        shapes, counts = zip(*Counter(map(_shape, pods)).most_common(), strict=True)
        typical = np.searchsorted(np.cumsum(counts), 0.95 * len(pods)) + 1
        self.cpu, self.gpus, self.size = np.array(shapes[:typical]).T[:, :, None]
        self.weights = np.array(counts[:typical]) / sum(counts[:typical])
        self.known = {}

    def _fragments(self, free, cpu):
        small = free < self.size[:, None]
        fits = (cpu >= self.cpu) & (self.gpus > 0) & ((~small).sum(axis=1) >= self.gpus)
        return self.weights @ np.where(fits, (free * small).sum(axis=1), free.sum(axis=0))

    def score(self, context, feasible):
        table, shape = context.table, _shape(context.pod)
        cpu, count, size = shape
        seen, self.drops = self.known.setdefault(shape, (table.pods * 0, np.zeros(table.free.shape)))
        changed = np.flatnonzero(seen != table.pods)
        seen[:], free, left = table.pods, table.free[:, changed], table.cpu[changed]
        before, room = self._fragments(free, left), free >= size
        if count == 1 and size < MILLI:
            for row, one in enumerate(np.eye(len(free), dtype=int)):
                after = self._fragments(free - size * one[:, None], left - cpu)
                self.drops[row, changed] = np.where(room[row], before - after, -1e5)
        else:
            taken = room & (room.cumsum(axis=0) <= count)
            self.drops[:, changed] = before - self._fragments(free - size * taken, left - cpu)
        return np.floor(100 / (1 + np.exp(-self.drops.max(axis=0) / MILLI)))

    def normalize(self, scores):
        return scores

    def gpu_costs(self, context, ask, column):
        return -self.drops[:, column]
