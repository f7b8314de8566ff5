"""Which model of GPU a pod may have: those that a trace lists, or the one that its siblings are on."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from nearfit.model.errors import quote
from nearfit.scheduler.framework.nodes import View
from nearfit.scheduler.framework.plugin import Cycle, Filter, Scorer
from nearfit.scheduler.framework.pods import Pod
from nearfit.scheduler.framework.status import SKIP, SUCCESS, Status, unresolvable, unschedulable
from nearfit.scheduler.framework.table import Mask, Numbers


def _has_one_of(cycle: Cycle, models: Iterable[str]) -> Mask:
    table = cycle.table
    return np.isin(table.model, [table.models[model] for model in models if model in table.models])


class GpuModel(Filter):
    def pre_filter(self, cycle: Cycle) -> Status:
        return SUCCESS if cycle.pod.models else SKIP

    def filter(self, cycle: Cycle) -> Mask:
        return _has_one_of(cycle, cycle.pod.models)

    def explain(self, cycle: Cycle, view: View) -> Status:
        return unresolvable(f"it cannot use {quote(view.model)}")


class SameModel(Filter, Scorer):
    """Workers that step together go at the pace of the slowest GPU among them."""

    is_cross_node = True

    def pre_filter(self, cycle: Cycle) -> Status:
        if not cycle.pod.owner:
            return SKIP
        views = filter(None, cycle.table.views)
        cycle.state[self.name] = Counter(
            v.model for v in views for pod in v.pods.values() if _is_sibling(cycle, pod)
        )
        return SUCCESS

    def add_pod(self, cycle: Cycle, other: Pod, view: View) -> None:
        cycle.state[self.name] = cycle.state[self.name] + Counter({view.model: _is_sibling(cycle, other)})

    def remove_pod(self, cycle: Cycle, other: Pod, view: View) -> None:
        cycle.state[self.name] = cycle.state[self.name] - Counter({view.model: _is_sibling(cycle, other)})

    def filter(self, cycle: Cycle) -> Mask:
        return _has_one_of(cycle, models) if (models := cycle.state[self.name]) else cycle.table.alive

    def explain(self, cycle: Cycle, view: View) -> Status:
        model = quote(min(cycle.state[self.name]))
        return unschedulable(f"its controller's other pods are on {model}, and the node has another model")

    def pre_score(self, cycle: Cycle, feasible: Mask) -> Status:
        return self.pre_filter(cycle)

    def score(self, cycle: Cycle, feasible: Mask) -> Numbers:
        return self.filter(cycle).astype(float)


def _is_sibling(cycle: Cycle, other: Pod) -> bool:
    return other.owner == cycle.pod.owner and bool(other.limits) and not other.terminating
