"""The exporter's HTTP routes: /metrics on the port, and /top on the socket."""

import os
import socket
from collections.abc import Callable, Iterator

import msgspec
from prometheus_client import CollectorRegistry, Metric

from nearfit.config.exporter import ExporterSettings
from nearfit.config.host import HostSettings
from nearfit.exporter import dcgm, metrics
from nearfit.exporter.process_details import ProcessDetails, ProcessInspector
from nearfit.exporter.snapshot import Snapshot
from nearfit.host.gpus import Process
from nearfit.runtime.http import Handler, Request, Response
from nearfit.runtime.scrapes import ScrapeCache
from nearfit.runtime.tasks import TaskRunner

MOST_PROCESSES = 20
_MOST_INSPECTED = 500


class Top(msgspec.Struct):
    """The reply to `nearfit top`. It describes users' processes, so the port never serves it."""

    snapshot: Snapshot = msgspec.field(name="frame")
    names: dict[int, str]
    details: dict[int, ProcessDetails] = {}


def heaviest(processes: list[Process]) -> list[Process]:
    return sorted(processes, key=lambda process: (-(process.memory or 0), process.pid))[:MOST_PROCESSES]


def top(snapshot: Snapshot, inspector: ProcessInspector) -> Top:
    listed = [heaviest(container.processes) for found in snapshot.gpus for container in found.containers]
    # There may be too many processes to inspect them all, so each container's heaviest comes first.
    pids = [each[rank].pid for rank in range(MOST_PROCESSES) for each in listed if rank < len(each)]
    return Top(snapshot, *inspector.inspect(dict.fromkeys(pids[:_MOST_INSPECTED])))


def top_route(settings: HostSettings, latest: Callable[[], Snapshot], tasks: TaskRunner) -> Handler:
    inspector = ProcessInspector(settings, tasks)
    return lambda _: Response.json(top(latest(), inspector))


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
