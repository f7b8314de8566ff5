"""Why no node takes a pod, as `kubectl describe` will show it. kube-scheduler adds up equal reasons."""

import numpy as np

from nearfit.scheduler.framework.framework import Attempt
from nearfit.scheduler.framework.plugin import Filter
from nearfit.scheduler.framework.status import Status
from nearfit.scheduler.framework.table import Mask, Numbers

MOST_TOLD_SINGLY = 20


def reasons(attempt: Attempt) -> dict[str, str]:
    """By node. Where a plugin turned down many, the closest of them speaks for all."""
    table = attempt.cycle.table
    found = {column: status.message for column, status in attempt.refused.items()}
    for plugin, rejected in attempt.rejected:
        columns = np.flatnonzero(rejected)
        if len(columns) <= MOST_TOLD_SINGLY or plugin.is_cheap_to_explain:
            found |= {column: attempt.why(column).message for column in columns.tolist()}
        else:
            found |= dict.fromkeys(columns.tolist(), _closest(attempt, plugin, columns))
    return {table.view(column).node.name: text for column, text in found.items()}


def closest_reason(attempt: Attempt, offered: Mask) -> str:
    """Why not on the node that got the furthest, nor on one with free GPUs that it may not use."""
    table, feasible = attempt.cycle.table, attempt.filter(offered)
    found = [(plugin, np.flatnonzero(rejected)) for plugin, rejected in attempt.rejected if rejected.any()]
    if feasible.any():
        view = table.view(int(feasible.argmax()))
        outcome = attempt.settle(view, attempt.cycle.request)
        why = (
            f"{outcome.message} (on {view.node.name})" if isinstance(outcome, Status) else "no way was found"
        )
    else:
        why = _closest(attempt, *found.pop()) if found else "no node is left to try"
    for plugin, columns in found:
        if (
            plugin.name == "NodeAffinity"
            and table.gpus_free[freest := columns[table.gpus_free[columns].argmax()]]
        ):
            why += f"; on {table.view(freest).node.name}, {attempt.why(freest).message}"
    return why


def _closest(attempt: Attempt, plugin: Filter, columns: Numbers) -> str:
    closest = int(columns[plugin.closeness(attempt.cycle)[columns].argmax()])
    return f"{attempt.why(closest).message} (on {attempt.cycle.table.view(closest).node.name}, the closest)"
