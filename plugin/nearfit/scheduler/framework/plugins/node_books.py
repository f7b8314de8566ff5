"""A pod with our resources needs a node whose published state is usable.

The plugin is named after the annotation nearfit.io/books. Its name is public, as a metric's label value.
"""

from nearfit.scheduler.framework.node_info import LOST_RECORD, NodeInfo
from nearfit.scheduler.framework.node_table import Mask
from nearfit.scheduler.framework.plugin import CycleContext, Filter
from nearfit.scheduler.framework.status import SKIP, SUCCESS, Status, unresolvable


class NodeBooks(Filter):
    def pre_filter(self, context: CycleContext) -> Status:
        return SUCCESS if context.pod.needs_node_state else SKIP

    def filter(self, context: CycleContext) -> Mask:
        return context.table.has_state

    if_empty = filter

    def explain(self, context: CycleContext, info: NodeInfo) -> Status:
        return unresolvable(info.node.state_error or LOST_RECORD)
