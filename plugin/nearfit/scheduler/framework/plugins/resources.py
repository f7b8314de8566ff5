"""CPU, memory and pods. kube-scheduler counts these, except when we ask what would happen."""

import numpy as np

from nearfit.model.allocation import Allocation
from nearfit.model.units import in_gib
from nearfit.scheduler.framework.node_info import NodeInfo
from nearfit.scheduler.framework.node_table import Mask, Numbers
from nearfit.scheduler.framework.plugin import CycleContext, Filter
from nearfit.scheduler.framework.plugins.device_ids import lacking_ids
from nearfit.scheduler.framework.pods import Pod
from nearfit.scheduler.framework.status import SUCCESS, Status, unschedulable


class Resources(Filter):
    def filter(self, context: CycleContext) -> Mask:
        fits: Mask = context.table.pods > 0
        for free, need in _needs(context):
            fits = fits & (free >= need)
        return fits

    def capacity(self, context: CycleContext, *, empty: bool) -> Numbers | None:
        table, pod = context.table, context.pod
        pairs = [(table.cpu_total, pod.cpu)] if empty else [(table.pods, 1), *_needs(context)]
        bounds = [free // need for free, need in pairs if need]
        return np.minimum.reduce(bounds) if bounds else None

    def check(self, context: CycleContext, info: NodeInfo, allocation: Allocation | None) -> Status:
        """Checks other resources, such as hugepages, which the table has no arrays for."""
        return (
            unschedulable(why)
            if context.pod.other_resources and (why := lacking_resource(context.pod, info))
            else SUCCESS
        )

    def explain(self, context: CycleContext, info: NodeInfo) -> Status:
        return unschedulable(lacking_resource(context.pod, info))


def _needs(context: CycleContext) -> list[tuple[Numbers, int]]:
    table, pod = context.table, context.pod
    each = (table.cpu, pod.cpu), (table.memory, pod.memory)
    return [(free, need) for free, need in each if need]


def lacking_resource(pod: Pod, info: NodeInfo) -> str:
    cpu, memory, _, pods = (max(0, amount) for amount in info.free)
    if cpu < pod.cpu:
        return f"needs {pod.cpu / 1000:g} CPUs; the node has {cpu / 1000:g}"
    if memory < pod.memory:
        return f"needs {in_gib(pod.memory)} GiB of memory; the node has {in_gib(memory)}"
    free = info.other_resources_free if pod.other_resources else {}
    for name, size in pod.other_resources:
        if free.get(name, size) < size:
            return f"needs {size} of {name}; the node has {max(0, free[name])}"
    return lacking_ids(pod, info) if pods else f"the node is at its limit of {info.node.most_pods} pods"
