"""Answers scrapes whose series mostly come from a snapshot, and renders each snapshot only once."""

import zlib
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Generic, NamedTuple, TypeVar

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from nearfit.runtime.http import Request, Response

_Snapshot = TypeVar("_Snapshot")

# Clients choose the content type, so they must not be able to fill the memory with its variants.
_MOST_FORMATS = 2
_END_OF_OPENMETRICS = b"# EOF\n"
_GZIP_WINDOW_BITS = 16 + zlib.MAX_WBITS


class _Families(NamedTuple):
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


class _Rendering:
    """One snapshot in one format. It is the start of a scrape, to which the live series are added."""

    def __init__(self, families: Iterable[Metric], encode: Callable[[Collector], bytes]) -> None:
        # Encoding one family at a time bounds the memory in use, and the time for which a call holds the GIL.
        self.parts = [self._encode(family, encode) for family in families]

    @staticmethod
    def _encode(family: Metric, encode: Callable[[Collector], bytes]) -> bytes:
        part = encode(_Families([family])).removesuffix(_END_OF_OPENMETRICS)
        if family.type == "unknown":
            # This is a counter without `_total`. Unlike OpenMetrics, the text format can declare that.
            return part.replace(b" untyped\n", b" counter\n", 1)
        return part

    @cached_property
    def _compressed(self) -> tuple[list[bytes], "zlib._Compress"]:
        compressor = zlib.compressobj(1, wbits=_GZIP_WINDOW_BITS)
        return [*map(compressor.compress, self.parts), compressor.flush(zlib.Z_SYNC_FLUSH)], compressor

    def compressed_with(self, ending: bytes) -> list[bytes]:
        """Continues a copy of the gzip stream, because not every client reads two streams in a row."""
        parts, unfinished = self._compressed
        compressor = unfinished.copy()
        return [*parts, compressor.compress(ending) + compressor.flush()]


class ScrapeCache(Generic[_Snapshot]):
    """Renders a snapshot when it is first scraped, and the registry's instruments for every scrape.

    It is not thread-safe. The HTTP server answers each route on one thread.
    """

    def __init__(self, registry: CollectorRegistry, collect: Callable[[_Snapshot], Iterable[Metric]]) -> None:
        self._registry, self._collect = registry, collect
        self._snapshot: _Snapshot | None = None
        self._renderings: dict[str, _Rendering] = {}

    def respond(self, request: Request, snapshot: _Snapshot, live: Iterable[Metric]) -> Response:
        """`live` has the families that change between snapshots, such as ages."""
        encode, content_type = choose_encoder(request.accept)
        if snapshot is not self._snapshot:
            self._snapshot, self._renderings = snapshot, {}
        if content_type not in self._renderings:
            if len(self._renderings) == _MOST_FORMATS:
                self._renderings.popitem()
            self._renderings[content_type] = _Rendering(self._collect(snapshot), encode)
        rendering = self._renderings[content_type]
        ending = encode(_Families([*live, *self._registry.collect()]))
        if request.accepts_gzip:
            return Response(rendering.compressed_with(ending), content_type, is_gzipped=True)
        return Response([*rendering.parts, ending], content_type)
