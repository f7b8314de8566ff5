"""`nearfit ray-exporter`: the parts, wired together."""

import logging
import os
import time

from nearfit import __version__
from nearfit.config.ray import RaySettings
from nearfit.kube.client import ApiServer
from nearfit.ray import series
from nearfit.ray.informers import RayInformers
from nearfit.runtime import logs
from nearfit.runtime.exposition import CONTENT_TYPE
from nearfit.runtime.http import Response, probe, serve_port
from nearfit.runtime.metrics import process_registry, render
from nearfit.runtime.tasks import TaskRunner

log = logging.getLogger(__name__)


def run_ray_exporter(settings: RaySettings) -> None:
    logs.set_up(settings.log_level, settings.log_format)
    tasks, registry = TaskRunner(), process_registry()
    tasks.exit_on_signals()
    server = ApiServer.required(os.environ, registry)
    informers = RayInformers(server, time.time)

    def metrics() -> Response:
        pieces = [*series.of_informers(informers.by_kind), render(registry)[0].decode()]
        with informers.counted() as tracker:
            # A counter that was shown at 0 before its pods had been read would seem to have been reset.
            if informers.has_counted:
                pieces += series.of_kuberay(tracker) if settings.kuberay_metrics else ()
                pieces += [*series.of_objects(tracker), *series.of_namespaces(tracker)]
        return Response("".join(pieces).encode(), CONTENT_TYPE)

    routes = {"/metrics": metrics, "/healthz": probe(list), "/readyz": probe(informers.not_ready)}
    log.info(
        "nearfit %s serves Ray metrics on %s",
        __version__,
        serve_port(settings.metrics_address, routes, tasks),
    )
    informers.start(tasks)
    while tasks.sleep(0.5):
        informers.log_changes()
