"""Why no node fits a pod, as `kubectl describe` shows it.

kube-scheduler adds up the nodes that have equal reasons, so a reason must not name its own node.
"""

import numpy as np

from nearfit.scheduler.framework.cycle import SchedulingCycle
from nearfit.scheduler.framework.node_table import Mask, Numbers
from nearfit.scheduler.framework.plugin import Filter
from nearfit.scheduler.framework.status import Status

MOST_EXPLAINED_SINGLY = 20


def reasons(cycle: SchedulingCycle) -> dict[str, str]:
    """Returns each node's reason. If a plugin rejected many, all get the reason of the closest."""
    table = cycle.context.table
    found = {column: status.message for column, status in cycle.refused.items()}
    for plugin, rejected in cycle.rejected:
        columns = np.flatnonzero(rejected)
        if len(columns) <= MOST_EXPLAINED_SINGLY or plugin.is_cheap_to_explain:
            found |= {column: cycle.why(column).message for column in columns.tolist()}
        else:
            found |= dict.fromkeys(columns.tolist(), _closest(cycle, plugin, columns))
    return {table.info(column).node.name: text for column, text in found.items()}


def closest_reason(cycle: SchedulingCycle, offered: Mask) -> str:
    """Explains the node that passed the most filters, and one with free GPUs that the pod may not use."""
    table, feasible = cycle.context.table, cycle.filter(offered)
    found = [(plugin, np.flatnonzero(rejected)) for plugin, rejected in cycle.rejected if rejected.any()]
    if feasible.any():
        info = table.info(int(feasible.argmax()))
        outcome = cycle.place_on(info, cycle.context.request)
        why = (
            f"{outcome.message} (on {info.node.name})"
            if isinstance(outcome, Status)
            else "no placement was found"
        )
    else:
        why = _closest(cycle, *found.pop()) if found else "no node is left to try"
    for plugin, columns in found:
        if (
            plugin.name == "NodeAffinity"
            and table.gpus_free[freest := columns[table.gpus_free[columns].argmax()]]
        ):
            why += f"; on {table.info(freest).node.name}, {cycle.why(freest).message}"
    return why


def _closest(cycle: SchedulingCycle, plugin: Filter, columns: Numbers) -> str:
    closest = int(columns[plugin.closeness(cycle.context)[columns].argmax()])
    return f"{cycle.why(closest).message} (on {cycle.context.table.info(closest).node.name}, the closest)"
