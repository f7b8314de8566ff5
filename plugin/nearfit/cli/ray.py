"""`nearfit ray-exporter`: the parts, wired together."""

import logging
import os
import time

from nearfit import __version__
from nearfit.config.ray import RaySettings
from nearfit.kube.client import ApiServer
from nearfit.ray import series
from nearfit.ray.watches import Watches
from nearfit.runtime import logs
from nearfit.runtime.exposition import CONTENT_TYPE
from nearfit.runtime.http import Page, probe, serve_port
from nearfit.runtime.metrics import process_registry, render
from nearfit.runtime.tasks import TaskRunner

log = logging.getLogger(__name__)


def run_ray_exporter(settings: RaySettings) -> None:
    logs.set_up(settings.log_level, settings.log_format)
    tasks, registry = TaskRunner(), process_registry()
    tasks.exit_on_signals()
    server = ApiServer.required(os.environ, registry)
    watches = Watches(server, time.time)

    def metrics() -> Page:
        pieces = [*series.of_watches(watches.informers), render(registry)[0].decode()]
        with watches.counted() as tracker:
            # A counter that was shown at 0 before its pods had been read would seem to have been reset.
            if watches.has_counted:
                pieces += series.of_kuberay(tracker) if settings.kuberay_metrics else ()
                pieces += [*series.of_objects(tracker), *series.of_namespaces(tracker)]
        return Page("".join(pieces).encode(), CONTENT_TYPE)

    routes = {"/metrics": metrics, "/healthz": probe(list), "/readyz": probe(watches.faults)}
    log.info(
        "nearfit %s serves Ray metrics on %s",
        __version__,
        serve_port(settings.metrics_address, routes, tasks),
    )
    watches.start(tasks)
    while tasks.sleep(0.5):
        watches.tell()
