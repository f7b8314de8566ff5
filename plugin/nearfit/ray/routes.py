"""The Ray exporter's /metrics route."""

import gc
import math
import time
from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Metric

from nearfit.ray import series
from nearfit.ray.informers import RayInformers
from nearfit.ray.tracker import UsageSnapshot
from nearfit.runtime.http import Request, Response
from nearfit.runtime.scrapes import ScrapeCache


class MetricsRoute:
    """Takes a snapshot for each scrape, unless the scrape arrived while the last one was being rendered.

    A large cluster takes seconds to render, so scrapers that each waited for their own turn would time out.
    """

    def __init__(self, informers: RayInformers, registry: CollectorRegistry, *, with_kuberay: bool) -> None:
        self._informers, self._with_kuberay = informers, with_kuberay
        self._cache = ScrapeCache(registry, self._collect)
        self._snapshot: UsageSnapshot | None = None
        self._rendered_at = -math.inf

    def __call__(self, request: Request) -> Response:
        # A scrape makes no reference cycles, but its many objects would set off full garbage collections.
        # With 10,000 jobs, each of those stops every thread, and so the probes, for 0.2 s.
        gc.disable()
        try:
            return self._respond(request)
        finally:
            gc.enable()

    def _respond(self, request: Request) -> Response:
        needs_snapshot = request.received > self._rendered_at
        if needs_snapshot:
            self._snapshot = self._informers.snapshot()
        live = list(series.collect_informers(self._informers.by_kind))
        response = self._cache.respond(request, self._snapshot, live)
        if needs_snapshot:
            self._rendered_at = time.monotonic()
        return response

    def _collect(self, snapshot: UsageSnapshot | None) -> Iterable[Metric]:
        return series.collect(snapshot, with_kuberay=self._with_kuberay) if snapshot else ()
