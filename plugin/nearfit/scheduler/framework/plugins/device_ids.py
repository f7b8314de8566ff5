"""The kubelet fails a pod for good if it has too few free device IDs for it. This also counts whole GPUs."""

from nearfit.model import names
from nearfit.scheduler.framework.node_info import NodeInfo, needed_ids
from nearfit.scheduler.framework.node_table import Mask, Numbers
from nearfit.scheduler.framework.plugin import CycleContext, Filter
from nearfit.scheduler.framework.pods import Pod
from nearfit.scheduler.framework.status import SKIP, SUCCESS, Status, unschedulable


class DeviceIds(Filter):
    is_cheap_to_explain = False

    def pre_filter(self, context: CycleContext) -> Status:
        context.state[self.name] = needs = needed_ids(context.pod)
        return SUCCESS if needs else SKIP

    def filter(self, context: CycleContext) -> Mask:
        fits = context.table.alive
        for resource, need in context.state[self.name].items():
            fits = fits & (context.table.free_ids(resource) >= need)
        return fits

    def if_empty(self, context: CycleContext) -> Mask:
        return context.table.whole_total >= context.pod.whole_gpus

    def capacity(self, context: CycleContext, *, empty: bool) -> Numbers | None:
        table, count = context.table, context.pod.whole_gpus
        return (table.whole_total if empty else table.whole) // count if count else None

    def explain(self, context: CycleContext, info: NodeInfo) -> Status:
        return unschedulable(lacking_ids(context.pod, info))

    def closeness(self, context: CycleContext) -> Numbers:
        """Among nodes with none free, one that has such GPUs at all is closer."""
        table = context.table
        if context.pod.whole_gpus:
            return 2 * table.whole + (table.whole_total >= context.pod.whole_gpus)
        return table.free_ids(next(iter(context.state[self.name])))


def lacking_ids(pod: Pod, info: NodeInfo) -> str:
    needs = needed_ids(pod)
    free = info.free_ids() if needs else {}
    for name, need in needs.items():
        if free[name] >= need:
            continue
        if name == names.WHOLE_GPU and not (info.node.has_one_pool and info.idle_gpus >= need):
            return info.too_few_whole(need)
        if name in info.node.unserved:
            return f"the node's status offers no {name}; is the nearfit DaemonSet running there?"
        return f"needs {need} of {name}; pods that wait on the node leave {max(0, free[name])}"
    return ""
