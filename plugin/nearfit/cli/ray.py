"""`nearfit ray-exporter`: the parts, wired together."""

import logging
import os
import signal
import time

from nearfit import __version__
from nearfit.config.ray import RaySettings
from nearfit.exporter import own
from nearfit.kube.client import ApiServer
from nearfit.ray import series
from nearfit.ray.watches import Watches
from nearfit.runtime import logs
from nearfit.runtime.exposition import CONTENT_TYPE
from nearfit.runtime.http import Page, probe, serve_port

log = logging.getLogger(__name__)


def run_ray_exporter(settings: RaySettings) -> None:
    logs.set_up(settings.log_level, settings.log_format)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: os._exit(0))
    server = ApiServer.required(os.environ)
    watches = Watches(server, time.time)

    def metrics() -> Page:
        pieces = [*series.of_watches(watches.followers), *own.render(server.meters)]
        with watches.counted() as tracker:
            # A counter that was shown at 0 before its pods had been read would seem to have been reset.
            if watches.has_counted:
                pieces += series.of_kuberay(tracker) if settings.kuberay_metrics else ()
                pieces += [*series.of_objects(tracker), *series.of_namespaces(tracker)]
        return Page("".join(pieces).encode(), CONTENT_TYPE)

    routes = {"/metrics": metrics, "/healthz": probe(list), "/readyz": probe(watches.faults)}
    log.info("nearfit %s serves Ray metrics on %s", __version__, serve_port(settings.metrics_address, routes))
    watches.start()
    while True:
        time.sleep(0.5)
        watches.tell()
