"""`nearfit queue` shows the queue as a new dispatcher would find it. It only reads the API server."""

import json
import os
import sys
import time
from dataclasses import replace
from typing import Any

from rich.console import Console
from rich.table import Table

from nearfit.cli.scheduler import options_of
from nearfit.config.scheduler import SchedulerSettings
from nearfit.kube.client import ApiServer
from nearfit.model.errors import printable
from nearfit.model.policies import POLICIES
from nearfit.scheduler.dispatcher.pod_groups import PodGroupInformers
from nearfit.scheduler.framework.cycle import Profile
from nearfit.scheduler.informers import read_once
from nearfit.scheduler.queue.dispatch_cycle import Dispatcher
from nearfit.scheduler.queue.manager import QueueStats
from nearfit.scheduler.queue.planners import Planners
from nearfit.scheduler.queue.workload import State, Workload


def show_queue(settings: SchedulerSettings, namespace: str | None, *, as_json: bool) -> None:
    rows = [row for row in _rows(settings) if namespace in (None, row["namespace"])]
    if as_json:
        print(json.dumps({"units": rows}, indent=2))
        return
    console, table = Console(highlight=False, markup=False, emoji=False), Table(box=None, pad_edge=False)
    for title in ("#", "Workload", "Pods", "Priority", "Waited", "Why"):
        table.add_column(title, overflow="fold", justify="left" if title in ("Workload", "Why") else "right")
    for row in rows:
        name = f"{row['namespace']}/{row['name']}" + " (gang)" * (row["kind"] == "PodGroup")
        numbers = str(row["pods"]), str(row["priority"]), _duration(row["waited_seconds"])
        table.add_row(str(row["position"] or "-"), printable(name), *numbers, printable(row["message"]))
    console.print(table if rows else "Nothing waits.")


def _rows(settings: SchedulerSettings) -> list[dict[str, Any]]:
    server, now = ApiServer.required(os.environ), time.time()
    cache = read_once(server, now)
    PodGroupInformers(server, cache.gangs, lambda update: update()).read_once()
    options = replace(options_of(settings), max_in_flight=sys.maxsize)
    dispatcher = Dispatcher(
        cache, Profile(scorers=POLICIES[settings.policy]), options, Planners(), QueueStats()
    )
    dispatcher.reconcile(now)
    manager = dispatcher.manager
    positions = {workload: number for number, workload in enumerate(manager.queue.in_order(), 1)}
    dispatcher.run_cycle(now, most=sys.maxsize)

    def row(workload: Workload) -> dict[str, Any]:
        first = workload.waiting[0]
        head = manager.queue.head_of(workload) if workload.state is State.QUEUED else workload
        reason, message = head.reason, head.message
        if workload.state is State.RESERVED:
            # Only the running dispatcher knows why a gang that fits has not started.
            group = manager.pod_group(workload)
            reason, message = (
                "Fits",
                (group and group.status_message) or "the workload fits, and waits for the dispatcher",
            )
        return {
            "position": positions.get(workload),
            "namespace": first.namespace,
            "name": workload.gang.name if workload.gang else first.name,
            "kind": "PodGroup" if workload.gang else "Pod",
            "pods": len(workload.waiting),
            "priority": workload.priority,
            "waited_seconds": max(0, int(now - first.created)),
            "reason": reason,
            "message": message,
        }

    others = (other for other in manager.workloads.values() if other.is_waiting and other not in positions)
    return list(map(row, [*positions, *others]))


def _duration(seconds: int) -> str:
    minutes, hours = seconds // 60, seconds // 3600
    if hours:
        return f"{hours}h{minutes % 60:02}m"
    return f"{minutes}m{seconds % 60:02}s" if minutes else f"{seconds}s"
