"""The node must have the pod's host memory, and by default on the NUMA nodes of the pod's GPUs."""

import numpy as np

from nearfit.model.request import NumaPolicy
from nearfit.model.units import GIB
from nearfit.scheduler.framework.node_info import NodeInfo
from nearfit.scheduler.framework.node_table import Mask, Numbers
from nearfit.scheduler.framework.plugin import CycleContext, Filter
from nearfit.scheduler.framework.plugins.gpu_fit import why_not
from nearfit.scheduler.framework.status import SKIP, SUCCESS, Status


class NumaFit(Filter):
    is_cheap_to_explain = False

    def pre_filter(self, context: CycleContext) -> Status:
        return SUCCESS if context.request and context.request.host_memory else SKIP

    def is_exact(self, context: CycleContext) -> bool:
        """Only the fit rule knows how memory is divided among the NUMA nodes of several GPUs."""
        return context.request is not None and context.request.most_gpus <= 1 and not context.pod.whole_gpus

    def filter(self, context: CycleContext) -> Mask:
        request, table = context.request, context.table
        assert request
        need = request.host_memory // GIB
        if not self.is_exact(context):
            return table.host_all >= need
        if not request.slices:
            return (
                table.host_best if request.options.numa_policy is NumaPolicy.REQUIRED else table.host_total
            ) >= need
        [gpu_slice] = request.slices
        context.state[self.name] = fitting_gpus = context.fitting_gpus[gpu_slice]
        local = fitting_gpus & (table.near >= need)
        has_local: Mask = local.any(axis=0)  # type: ignore[assignment]
        # A node uses remote memory only if no GPU has enough local memory.
        context.fitting_gpus[gpu_slice] = local | (fitting_gpus & ~has_local)
        return has_local if request.options.numa_policy is NumaPolicy.REQUIRED else table.host_total >= need

    def capacity(self, context: CycleContext, *, empty: bool) -> Numbers | None:
        assert context.request
        return None if empty else context.table.host_all // (context.request.host_memory // GIB)

    def explain(self, context: CycleContext, info: NodeInfo) -> Status:
        return why_not(context, info)

    def closeness(self, context: CycleContext) -> Numbers:
        if (fitting_gpus := context.state.get(self.name)) is None:
            return context.table.host_best
        return np.where(fitting_gpus, context.table.near, 0).max(axis=0)
