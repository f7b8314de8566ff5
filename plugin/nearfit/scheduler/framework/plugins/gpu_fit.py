"""Each container needs enough GPUs that have capacity for its slice."""

import numpy as np

from nearfit.model.request import ContainerRequest
from nearfit.model.units import WHOLE_PERCENT
from nearfit.placement.fit import Refusal
from nearfit.scheduler.framework.node_info import NodeInfo
from nearfit.scheduler.framework.node_table import Mask, Numbers
from nearfit.scheduler.framework.plugin import CycleContext, Filter
from nearfit.scheduler.framework.status import SKIP, SUCCESS, Status, unresolvable, unschedulable


def refusal_status(refusal: Refusal) -> Status:
    return (
        unresolvable(f"the pod can never fit: {refusal.reason}")
        if refusal.forever
        else unschedulable(refusal.reason)
    )


def why_not(context: CycleContext, info: NodeInfo) -> Status:
    """Gives the reason that the node's own fit rule gives."""
    outcome = info.fit(context.pod, context.request)
    return (
        refusal_status(outcome)
        if isinstance(outcome, Refusal)
        else unresolvable("the pod already has an allocation on the node")
    )


class GpuFit(Filter):
    is_cheap_to_explain = False

    def pre_filter(self, context: CycleContext) -> Status:
        return SUCCESS if context.request and context.request.slices else SKIP

    def filter(self, context: CycleContext) -> Mask:
        assert context.request
        fits, allowed = context.table.alive, _allowed(context)
        for gpu_slice in context.request.slices:
            fitting_gpus = context.fitting_gpus[gpu_slice] = (
                _fitting_gpus(context, gpu_slice)
                if allowed is None
                else _fitting_gpus(context, gpu_slice) & allowed
            )
            fits = fits & (
                fitting_gpus.any(axis=0)
                if gpu_slice.gpus == 1
                else fitting_gpus.sum(axis=0, dtype=np.int16) >= gpu_slice.gpus
            )
        return fits

    def if_empty(self, context: CycleContext) -> Mask:
        return self.capacity(context, empty=True) > 0

    def capacity(self, context: CycleContext, *, empty: bool) -> Numbers:
        assert context.request
        table, bounds = context.table, []
        for gpu_slice in context.request.slices:
            room = table.size if empty else table.free * _fitting_gpus(context, gpu_slice)
            slots = room // table.gib_for(gpu_slice)
            if gpu_slice.percent:
                slots = np.minimum(slots, (WHOLE_PERCENT if empty else table.percent) // gpu_slice.percent)
            bounds.append(slots.sum(axis=0) // gpu_slice.gpus * ((slots > 0).sum(axis=0) >= gpu_slice.gpus))
        return np.minimum.reduce(bounds)

    def is_exact(self, context: CycleContext) -> bool:
        return context.request is not None and len(context.request.slices) == 1 and not context.pod.whole_gpus

    def explain(self, context: CycleContext, info: NodeInfo) -> Status:
        return why_not(context, info)

    def closeness(self, context: CycleContext) -> Numbers:
        assert context.request
        table, count = context.table, context.request.slices[0].gpus
        return np.sort(table.free, axis=0)[max(0, len(table.free) - count)]


def _fitting_gpus(context: CycleContext, gpu_slice: ContainerRequest) -> Mask:
    table = context.table
    fitting_gpus: Mask = table.free >= table.gib_for(gpu_slice)
    if gpu_slice.percent == WHOLE_PERCENT:
        return fitting_gpus & ~table.shared
    return fitting_gpus & (table.percent >= gpu_slice.percent) if gpu_slice.percent else fitting_gpus


def _allowed(context: CycleContext) -> Mask | None:
    assert context.request
    options = context.request.options
    if not options.only and not options.never:
        return None
    allowed = np.zeros_like(context.table.shared)
    for column, info in enumerate(context.table.infos):
        gpus = info.state.machine.gpus if info else ()
        allowed[: len(gpus), column] = [options.allows(gpu.uuid) for gpu in gpus]
    return allowed
