"""`nearfit node`: the parts, wired together."""

import asyncio
import contextlib
import logging
import signal
import threading
import time
from typing import NoReturn

import msgspec

from nearfit import __version__
from nearfit.cli import service
from nearfit.config.settings import Settings
from nearfit.core.errors import NearfitError
from nearfit.core.limits import InForce, weakest
from nearfit.exporter.frame import Frame
from nearfit.exporter.monitor import Monitor
from nearfit.exporter.overruns import Overruns
from nearfit.exporter.routes import metrics_route, top_route
from nearfit.exporter.server import NODE_SOCKET, Page, probe, serve_port, serve_socket
from nearfit.exporter.usage import Usage
from nearfit.exporter.views import LedgerView
from nearfit.host.gpus import GpuSource
from nearfit.host.inventory import Inventory
from nearfit.host.pod_logs import read_names
from nearfit.kube.pods import NodePods
from nearfit.node.keeper import Keeper
from nearfit.node.ledger import Busy, Ledger
from nearfit.node.limits import Limits
from nearfit.node.plugin import Plugin
from nearfit.node.report import report
from nearfit.node.sockets import check_directory

log = logging.getLogger(__name__)


def run_node(settings: Settings, source: GpuSource, usage: Usage) -> NoReturn:
    api = _api(settings)
    inventory = Inventory(settings, source)
    check_directory(settings.kubelet_dir / "device-plugins")
    ledger = _open_ledger(settings)
    source.settled.wait(service.WAIT_FOR_GPUS)
    # With grants to look after, a GPU that has fallen off the bus must not stop the plugin.
    if (fault := inventory.unmatched_selection()) and not (ledger.books.pods or ledger.books.whole):
        raise NearfitError(fault)
    limits = Limits(settings, source)
    keeper = Keeper(settings, ledger, inventory, api, limits)
    plugin = Plugin(settings, keeper)

    def warnings() -> list[str]:
        return [*keeper.problems.current(), *plugin.not_ready(), *filter(None, [overruns.refusal])]

    def status() -> Page:
        found = report(ledger.books, read_names(settings.log_root), warnings(), _in_force(monitor.frame()))
        return Page(msgspec.json.encode(found), "application/json")

    overruns = Overruns(settings, lambda: monitor.frame(), api, usage.fresh_for)  # noqa: PLW0108
    view = LedgerView(lambda: ledger.books, limits.in_force, overruns.can_evict, warnings)
    monitor: Monitor = Monitor(settings, source, usage, view, api)
    routes = {
        "/metrics": metrics_route(settings, monitor.frame, lambda: overruns.evictions),
        "/healthz": probe(lambda: [*plugin.not_alive(), *monitor.not_alive()]),
        "/readyz": probe(plugin.not_ready),
    }
    address = serve_port(settings.metrics_address, routes)
    with keeper.problems.noting("status socket"):
        private = {"/status": status, "/top": top_route(monitor.frame, settings.proc_root)}
        serve_socket(settings.state_dir / NODE_SOCKET, private)
    log.info(
        "nearfit %s has %d GPUs, and serves metrics on %s", __version__, len(source.census.devices), address
    )
    monitor.start()
    overruns.start()
    if api:
        api.start(threading.Event())
    else:
        log.info("no API server is in use, so pods' annotations are not read")
    asyncio.run(_run_until_signalled(plugin))
    source.stop()
    service.leave()


def _api(settings: Settings) -> NodePods | None:
    api = service.find_api(settings)
    if settings.evict_overruns and api is None:
        raise NearfitError("--evict-overruns needs the API server. Set KUBECONFIG, or use a service account.")
    if settings.mps_shm_dir and not settings.mps_pipe_dir:
        raise NearfitError("--mps-shm-dir has no effect alone. Set --mps-pipe-dir too.")
    return api


def _open_ledger(settings: Settings) -> Ledger:
    """In an upgrade the old instance may still be running. It serves until it exits."""
    try:
        return Ledger(settings.state_dir)
    except Busy as busy:
        log.warning("%s; waiting for it to exit", busy)
    while True:
        time.sleep(0.02)
        with contextlib.suppress(Busy):
            return Ledger(settings.state_dir)


def _in_force(frame: Frame) -> dict[tuple[str, str], InForce]:
    found: dict[tuple[str, str], list[InForce]] = {}
    for row in (row for gpu in frame.gpus for row in gpu.rows):
        if row.limits:
            found.setdefault((row.who.pod_uid, row.who.container), []).append(row.limits)
    return {key: weakest(limits) for key, limits in found.items()}


async def _run_until_signalled(plugin: Plugin) -> None:
    task = asyncio.create_task(plugin.run())
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    with contextlib.suppress(asyncio.CancelledError):
        await task
    log.info("stopped; the grants stand")
