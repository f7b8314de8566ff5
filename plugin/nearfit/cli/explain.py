"""`nearfit explain` runs the scheduler's plugins for one pod on each node. It only reads the API server."""

import json
import os
import time
from typing import Any

from rich.console import Console
from rich.table import Table

from nearfit.kube.client import ApiServer
from nearfit.model.allocation import Allocation
from nearfit.model.errors import NearfitError, printable, quote
from nearfit.model.policies import POLICIES
from nearfit.model.units import in_gib, join_ids
from nearfit.scheduler.cache.cluster import Cache
from nearfit.scheduler.framework.cycle import Profile, SchedulingCycle
from nearfit.scheduler.framework.node_info import NodeInfo
from nearfit.scheduler.framework.pods import Pod
from nearfit.scheduler.informers import read_once


def explain(namespace: str, name: str, policy: str, *, as_json: bool) -> None:
    cache = read_once(ApiServer.required(os.environ), time.time())
    pod = next((pod for pod in cache.pods.values() if (pod.namespace, pod.name) == (namespace, name)), None)
    if pod is None:
        raise NearfitError(
            f"the namespace {quote(namespace)} has no unfinished pod {quote(name)}. Check the name, and -n."
        )
    rows = _where_it_is(cache, pod) if pod.node else _verdicts(cache, pod, policy)
    if as_json:
        print(
            json.dumps(
                {"namespace": namespace, "pod": name, "bound_to": pod.node or None, "nodes": rows}, indent=2
            )
        )
        return
    console, table = Console(highlight=False, markup=False, emoji=False), Table(box=None, pad_edge=False)
    for title in ("Node", "Fits", "Score", "Where, or why not"):
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(
            row["node"],
            "yes" if row["fits"] else "no",
            "" if row["score"] is None else f"{row['score']:.0f}",
            printable(row["detail"]),
        )
    fitting = f"fits {sum(row['fits'] for row in rows)} of {len(rows)} nodes"
    console.print(f"{pod.key} {f'is bound to {pod.node}' if pod.node else fitting}.\n")
    console.print(table)
    if not pod.node and not pod.is_fully_modelled:
        console.print(
            "\nThe pod's volumes, ports or rules about other pods are not checked. See 'kubectl describe'."
        )
    if not pod.node and (pod.gang or pod.gates):
        console.print("\nThe pod is gated or in a gang, so it may wait even if it fits. See 'nearfit queue'.")


def _where_it_is(cache: Cache, pod: Pod) -> list[dict[str, Any]]:
    if (info := cache.info(pod.node)) is None:
        return [_row(pod.node, "the node no longer exists")]
    outcome = info.fit(pod, pod.request())
    if outcome is None or isinstance(outcome, Allocation):
        return [_row(pod.node, _describe(info, outcome), fits=True)]
    return [_row(pod.node, outcome.reason)]


def _verdicts(cache: Cache, pod: Pod, policy: str) -> list[dict[str, Any]]:
    table = cache.table
    cycle = SchedulingCycle(Profile(scorers=POLICIES[policy]), pod, table, cache.histogram)
    if cycle.status.failed:
        raise NearfitError(f"no node can take {pod.key}: {cycle.status.message}")
    feasible = cycle.filter(table.alive)
    scores = dict(zip(*(some.tolist() for some in cycle.score(feasible)), strict=True))
    allocations = dict(cycle.choices(feasible))
    rows = [
        _row(
            table.info(column).node.name, _describe(table.info(column), allocation), scores[column], fits=True
        )
        for column, allocation in allocations.items()
    ]
    return rows + [
        _row(name, cycle.why(column).message)
        for name, column in sorted(table.columns.items())
        if column not in allocations
    ]


def _row(node: str, detail: str, score: float | None = None, *, fits: bool = False) -> dict[str, Any]:
    return {"node": node, "fits": fits, "score": score, "detail": detail}


def _describe(info: NodeInfo, allocation: Allocation | None) -> str:
    if allocation is None:
        return ""
    gpus = info.state.machine.gpu
    parts = [
        f"{s.container if s.whole else quote(s.container)} "
        f"on GPU {join_ids(gpus[u].index for u in s.gpus if u in gpus)}"
        for s in allocation.devices
    ]
    return "; ".join(
        [*parts, *(f"{in_gib(size)} GiB on NUMA node {node}" for node, size in allocation.numa.items())]
    )
