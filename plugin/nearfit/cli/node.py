"""`nearfit node`: the parts, wired together."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
import threading
import time
from typing import TYPE_CHECKING, NoReturn

import msgspec

from nearfit import __version__
from nearfit.config.settings import Settings
from nearfit.core.errors import NearfitError
from nearfit.exporter.usage import Usage
from nearfit.host.gpus import GpuSource
from nearfit.host.inventory import Inventory
from nearfit.host.nvml.source import NvmlGpus
from nearfit.host.pod_logs import read_names
from nearfit.host.simulated import SimulatedGpus
from nearfit.host.sysfs import read_numa_nodes
from nearfit.kube.pods import NodePods
from nearfit.node.ledger import Busy, Ledger

if TYPE_CHECKING:
    from nearfit.node.plugin import Plugin
    from nearfit.node.problems import Problems

log = logging.getLogger(__name__)

_WAIT_FOR_GPUS = 4.0


def run_node(settings: Settings) -> NoReturn:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    logging.getLogger("nearfit").setLevel(settings.log_level.upper())
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: _leave())
    # The kubelet's calls must not queue behind a busy thread for Python's default of 5 ms a turn.
    sys.setswitchinterval(0.001)
    api = NodePods.find(os.environ) if settings.api_server == "auto" else None
    source = _gpu_source(settings)
    inventory = Inventory(settings, source)
    usage = Usage(settings.proc_root, settings.sample_interval)
    source.on_reading = usage.observe
    source.start()

    # These load gRPC, while the probe loads NVML in its own process.
    from nearfit.node.keeper import Keeper
    from nearfit.node.plugin import Plugin
    from nearfit.node.sockets import check_directory

    check_directory(settings.kubelet_dir / "device-plugins")
    ledger = _open_ledger(settings)
    source.settled.wait(_WAIT_FOR_GPUS)
    # With grants to look after, a GPU that has fallen off the bus must not stop the plugin.
    if (fault := inventory.unmatched_selection()) and not (ledger.books.pods or ledger.books.whole):
        raise NearfitError(fault)
    keeper = Keeper(settings, ledger, inventory, api)
    plugin = Plugin(settings, keeper)
    _serve_http(settings, ledger, keeper.problems, plugin, source, usage)
    if api:
        api.start(threading.Event())
    else:
        log.info("no API server is in use, so pods' annotations are not read")
    asyncio.run(_run_until_signalled(plugin))
    source.stop()
    _leave()


def _leave() -> NoReturn:
    """Waits for no thread: one may be stuck on a disk, and every write is safe to cut short."""
    logging.shutdown()
    os._exit(0)


def _gpu_source(settings: Settings) -> GpuSource:
    if settings.gpu_backend == "nvml":
        return NvmlGpus(settings.sample_interval)
    if settings.gpu_backend == "simulated":
        nodes = [node.id for node in read_numa_nodes(settings.sys_root) if node.cpus]
        return SimulatedGpus(settings.sample_interval, settings.simulated_gpus, nodes, settings.proc_root)
    return GpuSource(settings.sample_interval)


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


def _serve_http(
    settings: Settings,
    ledger: Ledger,
    problems: "Problems",
    plugin: "Plugin",
    source: GpuSource,
    usage: Usage,
) -> None:
    from prometheus_client import CollectorRegistry, generate_latest

    from nearfit.exporter.metrics import Collector
    from nearfit.exporter.server import Page, probe, serve_port, serve_socket
    from nearfit.node.report import report

    def warnings() -> list[str]:
        return [*problems.current(), *plugin.not_ready()]

    def status() -> Page:
        found = report(ledger.books, read_names(settings.log_root), warnings(), live=True)
        return Page(msgspec.json.encode(found), "application/json")

    registry = CollectorRegistry()
    registry.register(Collector(lambda: ledger.books, warnings, source, usage, settings.log_root))
    routes = {
        "/metrics": lambda: Page(generate_latest(registry), "text/plain; version=0.0.4; charset=utf-8"),
        "/healthz": probe(plugin.not_alive),
        "/readyz": probe(plugin.not_ready),
    }
    address = serve_port(settings.metrics_address, routes)
    with problems.noting("status socket"):
        serve_socket(settings.state_dir, {"/status": status})
    log.info(
        "nearfit %s has %d GPUs, and serves metrics on %s",
        __version__,
        len(ledger.books.machine.gpus),
        address,
    )


async def _run_until_signalled(plugin: "Plugin") -> None:
    task = asyncio.create_task(plugin.run())
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    with contextlib.suppress(asyncio.CancelledError):
        await task
    log.info("stopped; the grants stand")
