"""A pod with our resources goes only where the books can be believed."""

from nearfit.scheduler.framework.nodes import View
from nearfit.scheduler.framework.plugin import Cycle, Filter
from nearfit.scheduler.framework.status import SKIP, SUCCESS, Status, unresolvable
from nearfit.scheduler.framework.table import Mask


class NodeBooks(Filter):
    def pre_filter(self, cycle: Cycle) -> Status:
        return SUCCESS if cycle.request else SKIP

    def filter(self, cycle: Cycle) -> Mask:
        return cycle.table.has_books

    if_empty = filter

    def explain(self, cycle: Cycle, view: View) -> Status:
        return unresolvable(view.node.trouble or "the node has lost its record of a running pod's grant")
