"""Each container needs enough GPUs with room for its slice."""

import numpy as np

from nearfit.model.request import ContainerRequest
from nearfit.model.units import GIB, WHOLE_PERCENT
from nearfit.placement.fit import Refusal
from nearfit.scheduler.framework.nodes import View
from nearfit.scheduler.framework.plugin import Cycle, Filter
from nearfit.scheduler.framework.status import SKIP, SUCCESS, Status, unresolvable, unschedulable
from nearfit.scheduler.framework.table import Mask, Numbers


def refusal_status(refusal: Refusal) -> Status:
    return (
        unresolvable(f"it can never fit: {refusal.reason}")
        if refusal.forever
        else unschedulable(refusal.reason)
    )


def why_not(cycle: Cycle, view: View) -> Status:
    """In the node's own words."""
    outcome = view.fit(cycle.pod, cycle.request)
    return refusal_status(outcome) if isinstance(outcome, Refusal) else unresolvable("it is there already")


class GpuFit(Filter):
    is_cheap_to_explain = False

    def pre_filter(self, cycle: Cycle) -> Status:
        return SUCCESS if cycle.request and cycle.request.slices else SKIP

    def filter(self, cycle: Cycle) -> Mask:
        assert cycle.request
        fits, allowed = cycle.table.alive, _allowed(cycle)
        for ask in cycle.request.slices:
            room = cycle.room[ask] = _room(cycle, ask) if allowed is None else _room(cycle, ask) & allowed
            fits = fits & (
                room.any(axis=0) if ask.gpus == 1 else room.sum(axis=0, dtype=np.int16) >= ask.gpus
            )
        return fits

    def if_empty(self, cycle: Cycle) -> Mask:
        return self.holds(cycle, empty=True) > 0

    def holds(self, cycle: Cycle, *, empty: bool) -> Numbers:
        assert cycle.request
        table, bounds = cycle.table, []
        for ask in cycle.request.slices:
            slots = (table.size if empty else table.free * _room(cycle, ask)) // (ask.gpu_memory // GIB)
            if ask.percent:
                slots = np.minimum(slots, (WHOLE_PERCENT if empty else table.percent) // ask.percent)
            bounds.append(slots.sum(axis=0) // ask.gpus * ((slots > 0).sum(axis=0) >= ask.gpus))
        return np.minimum.reduce(bounds)

    def is_exact(self, cycle: Cycle) -> bool:
        return cycle.request is not None and len(cycle.request.slices) == 1

    def explain(self, cycle: Cycle, view: View) -> Status:
        return why_not(cycle, view)

    def closeness(self, cycle: Cycle) -> Numbers:
        assert cycle.request
        table, count = cycle.table, cycle.request.slices[0].gpus
        return np.sort(table.free, axis=0)[max(0, len(table.free) - count)]


def _room(cycle: Cycle, ask: ContainerRequest) -> Mask:
    table = cycle.table
    room: Mask = table.free >= ask.gpu_memory // GIB
    if ask.percent == WHOLE_PERCENT:
        return room & ~table.shared
    return room & (table.percent >= ask.percent) if ask.percent else room


def _allowed(cycle: Cycle) -> Mask | None:
    assert cycle.request
    options = cycle.request.options
    if not options.only and not options.never:
        return None
    allowed = np.zeros_like(cycle.table.shared)
    for column, view in enumerate(cycle.table.views):
        gpus = view.state.machine.gpus if view else ()
        allowed[: len(gpus), column] = [options.allows(gpu.uuid) for gpu in gpus]
    return allowed
