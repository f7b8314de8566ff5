"""What every component's scrape has in common. prometheus-client holds and renders all series."""

from collections.abc import Iterable, Iterator, Sequence

import prometheus_client
from prometheus_client import CollectorRegistry, Gauge, Metric, ProcessCollector
from prometheus_client.exposition import choose_encoder
from prometheus_client.samples import Sample

from nearfit import __version__

DURATION_BUCKETS = (0.0001, 0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 30)

# In the text format, each `_created` series would be one more gauge beside every counter.
prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]

Labels = dict[str, str]
Series = tuple[Labels, float | None]
"""A value of None is unknown, and has no series."""


class DurationHistogram(prometheus_client.Histogram):
    """Writes a whole bound as `le="10"`, which released queries select. The library would write `10.0`."""

    def __init__(
        self,
        name: str,
        documentation: str,
        labelnames: Iterable[str] = (),
        *,
        buckets: Sequence[float] = DURATION_BUCKETS,
        **options: object,
    ) -> None:
        super().__init__(name, documentation, labelnames, buckets=buckets, **options)  # type: ignore[arg-type]

    def collect(self) -> Iterable[Metric]:
        for family in super().collect():
            for sample in family.samples:
                if "le" in sample.labels:
                    sample.labels["le"] = sample.labels["le"].removesuffix(".0")
            yield family


def labels(**pairs: object) -> Labels:
    """Replaces lone surrogates, which names from the file system can hold and UTF-8 cannot encode."""
    return {
        name: text if (text := str(value)).isascii() else text.encode(errors="replace").decode()
        for name, value in pairs.items()
    }


def family(
    name: str, documentation: str, series: Iterable[Series], *, is_counter: bool = False
) -> Iterator[Metric]:
    """Yields the family of series with exactly this name, unless no value is known.

    A name that ends in `_total` is a counter's. The library would add that suffix to any other counter, and
    OpenMetrics demands it, so a counter without it has the type `unknown`.
    """
    stem = name.removesuffix("_total")
    metric = Metric(stem, documentation, "counter" if stem != name else "unknown" if is_counter else "gauge")
    metric.samples = [Sample(name, key, value) for key, value in series if value is not None]
    if metric.samples:
        yield metric


def process_registry() -> CollectorRegistry:
    """A registry with the series that describe this process. Each part adds its own instruments."""
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    build = Gauge("nearfit_build_info", "1, with nearfit's version.", ["version"], registry=registry)
    build.labels(__version__).set(1)
    return registry


def render(registry: CollectorRegistry, accept: str = "") -> tuple[bytes, str]:
    """The scrape and its content type. It is OpenMetrics if the request's Accept header asks for that."""
    encode, content_type = choose_encoder(accept)
    return encode(registry), content_type
