"""What the exporter serves."""

import os
import socket
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
from prometheus_client import CollectorRegistry, Metric

from nearfit.config.exporter import ExporterSettings
from nearfit.exporter import dcgm, metrics
from nearfit.exporter.snapshot import Snapshot
from nearfit.host.gpus import Process
from nearfit.host.procfs import process_name
from nearfit.runtime.http import Handler, Request, Response
from nearfit.runtime.scrapes import ScrapeCache

MOST_PROCESSES = 20
_MOST_NAMES = 500


class Top(msgspec.Struct):
    """For `nearfit top`. Process names go only to the socket in the state directory, never to the port."""

    snapshot: Snapshot = msgspec.field(name="frame")
    names: dict[int, str]


def heaviest(processes: list[Process]) -> list[Process]:
    return sorted(processes, key=lambda process: (-(process.memory or 0), process.pid))[:MOST_PROCESSES]


def top(snapshot: Snapshot, proc_root: Path) -> Top:
    listed = [heaviest(container.processes) for found in snapshot.gpus for container in found.containers]
    # Each container's heaviest first, in case there are too many to name them all.
    pids = [each[rank].pid for rank in range(MOST_PROCESSES) for each in listed if rank < len(each)]
    return Top(snapshot, {pid: process_name(proc_root, pid) for pid in pids[:_MOST_NAMES]})


def top_route(latest: Callable[[], Snapshot], proc_root: Path) -> Handler:
    return lambda _: Response.json(top(latest(), proc_root))


def metrics_route(
    settings: ExporterSettings, latest: Callable[[], Snapshot], registry: CollectorRegistry
) -> Handler:
    hostname = os.environ.get("NODE_NAME") or socket.gethostname()

    def collect(snapshot: Snapshot) -> Iterator[Metric]:
        yield from metrics.collect(snapshot)
        if settings.dcgm_names:
            yield from dcgm.collect(snapshot, hostname)

    cache = ScrapeCache(registry, collect)

    def answer(request: Request) -> Response:
        snapshot = latest()
        return cache.respond(request, snapshot, metrics.collect_ages(snapshot))

    return answer
