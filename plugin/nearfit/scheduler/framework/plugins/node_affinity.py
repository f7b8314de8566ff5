"""Taints, cordons and node affinity. kube-scheduler checks these, except when we ask what would happen."""

from nearfit.scheduler.framework.node_info import NodeInfo
from nearfit.scheduler.framework.node_table import Mask
from nearfit.scheduler.framework.plugin import CycleContext, Filter
from nearfit.scheduler.framework.status import Status, unresolvable


class NodeAffinity(Filter):
    def filter(self, context: CycleContext) -> Mask:
        return context.table.admitting(context.pod.affinity)

    if_empty = filter

    def explain(self, context: CycleContext, info: NodeInfo) -> Status:
        return unresolvable(context.pod.affinity.objection(info.node.labels, info.node.taints))
