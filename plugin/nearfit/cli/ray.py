"""`nearfit ray-exporter`: starts the informers and serves their metrics."""

import logging
import os
import sys
import time

from nearfit import __version__
from nearfit.config.ray import RaySettings
from nearfit.kube.client import ApiServer
from nearfit.ray.informers import RayInformers
from nearfit.ray.routes import MetricsRoute
from nearfit.runtime import logs
from nearfit.runtime.http import Routes, probe, serve_port
from nearfit.runtime.metrics import process_registry
from nearfit.runtime.tasks import TaskRunner

log = logging.getLogger(__name__)

# A probe needs the GIL a dozen times. During a scrape, Python's default would make it wait 5 ms each time.
_SWITCH_SECONDS = 0.0001


def run_ray_exporter(settings: RaySettings) -> None:
    logs.set_up(settings.log_level, settings.log_format)
    tasks, registry = TaskRunner(), process_registry()
    tasks.exit_on_signals()
    sys.setswitchinterval(_SWITCH_SECONDS)
    server = ApiServer.required(os.environ, registry)
    informers = RayInformers(server, time.time)

    metrics = MetricsRoute(informers, registry, with_kuberay=settings.kuberay_metrics)
    routes: Routes = {"/metrics": metrics, "/healthz": probe(list), "/readyz": probe(informers.not_ready)}
    log.info(
        "nearfit %s serves Ray metrics on %s",
        __version__,
        serve_port(settings.metrics_address, routes, tasks),
    )
    informers.start(tasks)
    while tasks.sleep(0.5):
        informers.log_changes()
