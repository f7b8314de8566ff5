"""For a container on several GPUs: as a score, the best links; as a filter, NVLink between them all."""

from itertools import combinations

import numpy as np

from nearfit.model.allocation import Allocation
from nearfit.model.errors import quote
from nearfit.model.request import ContainerRequest
from nearfit.placement.links import best_set, pair_score, set_score
from nearfit.scheduler.framework.nodes import View
from nearfit.scheduler.framework.plugin import Cycle, Filter, Scorer
from nearfit.scheduler.framework.status import SKIP, SUCCESS, Status, unschedulable
from nearfit.scheduler.framework.table import Mask, Numbers

_ONE_NVLINK = pair_score(None, 1)


def _asks(cycle: Cycle) -> list[ContainerRequest]:
    return [ask for ask in cycle.request.slices if ask.gpus > 1] if cycle.request else []


class LinkQuality(Filter, Scorer):
    def pre_filter(self, cycle: Cycle) -> Status:
        return SUCCESS if _asks(cycle) else SKIP

    def filter(self, cycle: Cycle) -> Mask:
        return cycle.table.alive

    def is_exact(self, cycle: Cycle) -> bool:
        return False

    def check(self, cycle: Cycle, view: View, allocation: Allocation | None) -> Status:
        links = view.state.machine.links
        for held in allocation.devices if allocation else ():
            if any(links.get(a, {}).get(b, 0) < _ONE_NVLINK for a, b in combinations(held.gpus, 2)):
                return unschedulable(
                    f"the best {len(held.gpus)} GPUs for {quote(held.container)} are not all joined by NVLink"
                )
        return SUCCESS

    def pre_score(self, cycle: Cycle, feasible: Mask) -> Status:
        return self.pre_filter(cycle)

    def score(self, cycle: Cycle, feasible: Mask) -> Numbers:
        """Nodes that are wired alike and have the same GPUs free are searched once."""
        table, columns = cycle.table, np.flatnonzero(feasible)
        scores = np.zeros(len(table))
        for ask in _asks(cycle):
            room = cycle.room[ask][:, columns]
            kinds = table.wiring[columns].astype(np.int64)
            for byte in np.packbits(room, axis=0):
                kinds = np.unique(kinds * 256 + byte, return_inverse=True)[1]
            best = []
            for at in np.unique(kinds, return_index=True)[1]:
                machine = table.view(columns[at]).state.machine
                free = [machine.gpus[row].uuid for row in np.flatnonzero(room[:, at])]
                best.append(set_score(machine.links, best_set(machine.links, free, ask.gpus)))
            scores[columns] += np.array(best)[kinds]
        return scores

    def normalize(self, scores: Numbers) -> Numbers:
        """As a part of the best, so that a slightly better PCIe path does not outweigh the packing."""
        return scores / scores.max() * 100 if scores.max() else scores
