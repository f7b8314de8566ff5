"""Which model of GPU a pod may have: those that a trace lists, or the one that its siblings are on."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from nearfit.model.errors import quote
from nearfit.scheduler.framework.node_info import NodeInfo
from nearfit.scheduler.framework.node_table import Mask, Numbers
from nearfit.scheduler.framework.plugin import CycleContext, Filter, Scorer
from nearfit.scheduler.framework.pods import Pod
from nearfit.scheduler.framework.status import SKIP, SUCCESS, Status, unresolvable, unschedulable


def _has_one_of(context: CycleContext, models: Iterable[str]) -> Mask:
    table = context.table
    return np.isin(table.model, [table.models[model] for model in models if model in table.models])


class GpuModel(Filter):
    def pre_filter(self, context: CycleContext) -> Status:
        return SUCCESS if context.pod.models else SKIP

    def filter(self, context: CycleContext) -> Mask:
        return _has_one_of(context, context.pod.models)

    def explain(self, context: CycleContext, info: NodeInfo) -> Status:
        return unresolvable(f"the pod cannot use the GPU model {quote(info.model)}")


class SameModel(Filter, Scorer):
    """Keeps a controller's pods on one GPU model, because synchronized workers wait for the slowest."""

    is_cross_node = True

    def pre_filter(self, context: CycleContext) -> Status:
        if not context.pod.owner:
            return SKIP
        infos = filter(None, context.table.infos)
        context.state[self.name] = Counter(
            v.model for v in infos for pod in v.pods.values() if _is_sibling(context, pod)
        )
        return SUCCESS

    def add_pod(self, context: CycleContext, other: Pod, info: NodeInfo) -> None:
        context.state[self.name] = context.state[self.name] + Counter(
            {info.model: _is_sibling(context, other)}
        )

    def remove_pod(self, context: CycleContext, other: Pod, info: NodeInfo) -> None:
        context.state[self.name] = context.state[self.name] - Counter(
            {info.model: _is_sibling(context, other)}
        )

    def filter(self, context: CycleContext) -> Mask:
        return _has_one_of(context, models) if (models := context.state[self.name]) else context.table.alive

    def explain(self, context: CycleContext, info: NodeInfo) -> Status:
        model = quote(min(context.state[self.name]))
        return unschedulable(f"the controller's other pods are on {model}, and the node has another model")

    def pre_score(self, context: CycleContext, feasible: Mask) -> Status:
        return self.pre_filter(context)

    def score(self, context: CycleContext, feasible: Mask) -> Numbers:
        return self.filter(context).astype(float)


def _is_sibling(context: CycleContext, other: Pod) -> bool:
    return other.owner == context.pod.owner and bool(other.limits) and not other.terminating
