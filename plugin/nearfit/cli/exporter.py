"""`nearfit exporter`: runs the standalone exporter, beside any other GPU plugin."""

import logging
from dataclasses import replace
from typing import NoReturn

from nearfit import __version__
from nearfit.cli import service
from nearfit.config.node import NodeSettings
from nearfit.config.values import Reserve
from nearfit.exporter.collector import Collector
from nearfit.exporter.other_plugins import OtherPluginsView
from nearfit.exporter.routes import metrics_route, top_route
from nearfit.host.inventory import Inventory, missing_driver
from nearfit.kube.pods import NodePods
from nearfit.kubelet.pod_resources import PodResourcesClient
from nearfit.runtime.http import EXPORTER_SOCKET, probe, serve_port, serve_socket

log = logging.getLogger(__name__)

_WAIT_FOR_KUBELET = 1.0


def start_standalone_collector(
    settings: NodeSettings, sampling: service.Sampling, api: NodePods | None, *, read_only: bool = True
) -> Collector:
    source, usage, _, tasks = sampling
    # A config file shared with the node may reserve memory, but the exporter allocates none.
    inventory = Inventory(replace(settings, reserved_memory=Reserve()), source, read_only=read_only)
    kubelet = PodResourcesClient(settings.kubelet_dir)
    kubelet.start(tasks)
    source.wait_until_read(service.WAIT_FOR_GPUS)
    kubelet.has_polled.wait(_WAIT_FOR_KUBELET)
    collector = Collector(settings, source, usage, OtherPluginsView(inventory, kubelet), api)
    collector.start(tasks)
    return collector


def run_exporter(settings: NodeSettings, sampling: service.Sampling) -> NoReturn:
    source, _, registry, tasks = sampling
    api = service.find_api(settings, registry) if settings.pod_labels else None
    if api:
        api.start(tasks)
    collector = start_standalone_collector(settings, sampling, api, read_only=False)
    routes = {
        "/metrics": metrics_route(settings, collector.snapshot, registry),
        "/healthz": probe(collector.not_alive),
        "/readyz": probe(
            lambda: [*collector.not_alive(), *missing_driver(source.inventory, settings.sys_root)]
        ),
    }
    address = serve_port(settings.metrics_address, routes, tasks)
    try:
        settings.state_dir.mkdir(parents=True, exist_ok=True)
        serve_socket(
            settings.state_dir / EXPORTER_SOCKET,
            {"/top": top_route(settings, collector.snapshot, tasks)},
            tasks,
        )
    except OSError as error:
        log.info(
            "cannot create a socket in %s (%s), so 'nearfit top' will sample the GPUs itself",
            settings.state_dir,
            error.strerror,
        )
    if source.inventory.error:
        log.warning("%s; trying again", source.inventory.error)
    log.info(
        "nearfit %s has %d GPUs, and serves metrics on %s",
        __version__,
        len(source.inventory.devices),
        address,
    )
    # Python misses a signal that arrives just before a wait begins, until that wait ends.
    while tasks.sleep(1):
        pass
    tasks.exit()
