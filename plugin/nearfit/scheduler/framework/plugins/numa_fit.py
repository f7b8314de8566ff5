"""The pod's host memory must be there, and unless it says otherwise, near its GPUs."""

import numpy as np

from nearfit.model.request import NumaPolicy
from nearfit.model.units import GIB
from nearfit.scheduler.framework.nodes import View
from nearfit.scheduler.framework.plugin import Cycle, Filter
from nearfit.scheduler.framework.plugins.gpu_fit import why_not
from nearfit.scheduler.framework.status import SKIP, SUCCESS, Status
from nearfit.scheduler.framework.table import Mask, Numbers


class NumaFit(Filter):
    is_cheap_to_explain = False

    def pre_filter(self, cycle: Cycle) -> Status:
        return SUCCESS if cycle.request and cycle.request.host_memory else SKIP

    def is_exact(self, cycle: Cycle) -> bool:
        """Memory is divided over several GPUs' nodes by a rule that only `place` has."""
        return cycle.request is not None and cycle.request.most_gpus <= 1 and not cycle.pod.whole_gpus

    def filter(self, cycle: Cycle) -> Mask:
        request, table = cycle.request, cycle.table
        assert request
        need = request.host_memory // GIB
        if not self.is_exact(cycle):
            return table.host_all >= need
        if not request.slices:
            return (
                table.host_best if request.options.numa_policy is NumaPolicy.REQUIRED else table.host_total
            ) >= need
        [ask] = request.slices
        cycle.state[self.name] = room = cycle.room[ask]
        local = room & (table.near >= need)
        has_local: Mask = local.any(axis=0)  # type: ignore[assignment]
        # A node takes remote memory only if no GPU has it near.
        cycle.room[ask] = local | (room & ~has_local)
        return has_local if request.options.numa_policy is NumaPolicy.REQUIRED else table.host_total >= need

    def holds(self, cycle: Cycle, *, empty: bool) -> Numbers | None:
        assert cycle.request
        return None if empty else cycle.table.host_all // (cycle.request.host_memory // GIB)

    def explain(self, cycle: Cycle, view: View) -> Status:
        return why_not(cycle, view)

    def closeness(self, cycle: Cycle) -> Numbers:
        if (room := cycle.state.get(self.name)) is None:
            return cycle.table.host_best
        return np.where(room, cycle.table.near, 0).max(axis=0)
