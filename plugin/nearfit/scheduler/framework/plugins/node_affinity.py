"""Taints, cordons and node affinity. kube-scheduler checks these, except when we ask what would happen."""

from nearfit.scheduler.framework.nodes import View
from nearfit.scheduler.framework.plugin import Cycle, Filter
from nearfit.scheduler.framework.status import Status, unresolvable
from nearfit.scheduler.framework.table import Mask


class NodeAffinity(Filter):
    def filter(self, cycle: Cycle) -> Mask:
        return cycle.table.admitting(cycle.pod.affinity)

    if_empty = filter

    def explain(self, cycle: Cycle, view: View) -> Status:
        return unresolvable(cycle.pod.affinity.objection(view.node.labels, view.node.taints))
