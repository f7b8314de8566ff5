"""CPU, memory, whole GPUs and pods. kube-scheduler counts these, except when we ask what would happen."""

import numpy as np

from nearfit.model import names
from nearfit.model.allocation import Allocation
from nearfit.model.units import in_gib
from nearfit.scheduler.framework.nodes import View
from nearfit.scheduler.framework.plugin import Cycle, Filter
from nearfit.scheduler.framework.pods import Pod
from nearfit.scheduler.framework.status import SUCCESS, Status, unschedulable
from nearfit.scheduler.framework.table import Mask, Numbers


class Resources(Filter):
    def filter(self, cycle: Cycle) -> Mask:
        fits: Mask = cycle.table.pods > 0
        for free, need in _needs(cycle):
            fits = fits & (free >= need)
        return fits

    def holds(self, cycle: Cycle, *, empty: bool) -> Numbers | None:
        table, pod = cycle.table, cycle.pod
        pairs = (
            [(table.cpu_total, pod.cpu), (table.whole_total, pod.whole_gpus)]
            if empty
            else [(table.pods, 1), *_needs(cycle)]
        )
        bounds = [free // need for free, need in pairs if need]
        return np.minimum.reduce(bounds) if bounds else None

    def check(self, cycle: Cycle, view: View, allocation: Allocation | None) -> Status:
        """Further resources, such as hugepages, are in no array."""
        return unschedulable(why) if cycle.pod.others and (why := lack(cycle.pod, view)) else SUCCESS

    def explain(self, cycle: Cycle, view: View) -> Status:
        return unschedulable(lack(cycle.pod, view))


def _needs(cycle: Cycle) -> list[tuple[Numbers, int]]:
    table, pod = cycle.table, cycle.pod
    each = (table.cpu, pod.cpu), (table.memory, pod.memory), (table.whole, pod.whole_gpus)
    return [(free, need) for free, need in each if need]


def lack(pod: Pod, view: View) -> str:
    cpu, memory, whole, pods = (max(0, amount) for amount in view.free)
    if cpu < pod.cpu:
        return f"needs {pod.cpu / 1000:g} CPUs; the node has {cpu / 1000:g}"
    if memory < pod.memory:
        return f"needs {in_gib(pod.memory)} GiB of memory; the node has {in_gib(memory)}"
    if whole < pod.whole_gpus:
        return f"needs {pod.whole_gpus} of {names.WHOLE_GPU}; the node has {whole}"
    free = view.others_free if pod.others else {}
    for name, size in pod.others:
        if free.get(name, size) < size:
            return f"needs {size} of {name}; the node has {max(0, free[name])}"
    return "" if pods else f"the node has its {view.node.most_pods} pods"
