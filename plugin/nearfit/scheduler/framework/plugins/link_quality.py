"""For a container with several GPUs, the score prefers the best links and the filter requires NVLink."""

from itertools import combinations

import numpy as np

from nearfit.model.allocation import Allocation
from nearfit.model.errors import quote
from nearfit.model.request import ContainerRequest
from nearfit.placement.links import best_set, pair_score, set_score
from nearfit.scheduler.framework.node_info import NodeInfo
from nearfit.scheduler.framework.node_table import Mask, Numbers
from nearfit.scheduler.framework.plugin import CycleContext, Filter, Scorer
from nearfit.scheduler.framework.status import SKIP, SUCCESS, Status, unschedulable

_ONE_NVLINK = pair_score(None, 1)


def _multi_gpu_slices(context: CycleContext) -> list[ContainerRequest]:
    return (
        [gpu_slice for gpu_slice in context.request.slices if gpu_slice.gpus > 1] if context.request else []
    )


class LinkQuality(Filter, Scorer):
    def pre_filter(self, context: CycleContext) -> Status:
        return SUCCESS if _multi_gpu_slices(context) or context.pod.whole_gpus > 1 else SKIP

    def filter(self, context: CycleContext) -> Mask:
        return context.table.alive

    def is_exact(self, context: CycleContext) -> bool:
        return False

    def check(self, context: CycleContext, info: NodeInfo, allocation: Allocation | None) -> Status:
        links, count = info.state.machine.links, context.pod.whole_gpus
        if count > 1 and len(allocation.whole_gpus if allocation else ()) < count:
            return unschedulable(
                "nearfit does not serve this node's whole GPUs, so their links are not known"
            )
        for held in allocation.devices if allocation else ():
            if any(links.get(a, {}).get(b, 0) < _ONE_NVLINK for a, b in combinations(held.gpus, 2)):
                return unschedulable(
                    f"the best {len(held.gpus)} GPUs for {quote(held.container)} are not all joined by NVLink"
                )
        return SUCCESS

    def pre_score(self, context: CycleContext, feasible: Mask) -> Status:
        return self.pre_filter(context)

    def score(self, context: CycleContext, feasible: Mask) -> Numbers:
        """Nodes with the same topology and the same free GPUs are searched only once."""
        table, columns = context.table, np.flatnonzero(feasible)
        scores = np.zeros(len(table))
        sets = [(context.fitting_gpus[gpu_slice], gpu_slice.gpus) for gpu_slice in _multi_gpu_slices(context)]
        if context.pod.whole_gpus > 1:
            sets.append((table.idle, context.pod.whole_gpus))
        for candidates, count in sets:
            fitting_gpus = candidates[:, columns]
            kinds = table.topology[columns].astype(np.int64)
            for byte in np.packbits(fitting_gpus, axis=0):
                kinds = np.unique(kinds * 256 + byte, return_inverse=True)[1]
            best = []
            for at in np.unique(kinds, return_index=True)[1]:
                machine = table.info(columns[at]).state.machine
                free = [machine.gpus[row].uuid for row in np.flatnonzero(fitting_gpus[:, at])]
                best.append(set_score(machine.links, best_set(machine.links, free, count)))
            scores[columns] += np.array(best)[kinds]
        return scores

    def normalize(self, scores: Numbers) -> Numbers:
        """Scales to the best score, so that a slightly better PCIe path does not outweigh packing."""
        return scores / scores.max() * 100 if scores.max() else scores
