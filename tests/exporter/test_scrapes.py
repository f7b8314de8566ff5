"""The cache of rendered snapshots."""

import zlib

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Counter
from prometheus_client.openmetrics import parser as openmetrics
from prometheus_client.parser import text_string_to_metric_families

from nearfit.runtime.http import Request
from nearfit.runtime.metrics import family, labels
from nearfit.runtime.scrapes import ScrapeCache
from tests.support.node import samples
from tests.support.scrapes import OPENMETRICS

PARSERS = {"": text_string_to_metric_families, OPENMETRICS: openmetrics.text_string_to_metric_families}


class Service:
    """Its snapshots are lists of series, which all belong to the family `m`."""

    def __init__(self, name="m", **options):
        registry, self.renderings = CollectorRegistry(), 0
        self.calls = Counter("calls", "Calls.", registry=registry)

        def collect(series):
            self.renderings += 1
            return family(name, "Help.", series, **options)

        self._cache = ScrapeCache(registry, collect)

    def scrape(self, snapshot, accept="", gzip=False):
        body = b"".join(self._cache.respond(Request(accept, gzip), snapshot, ()).body)
        # Unlike the gzip module, zlib stops at the end of the first stream.
        return (zlib.decompress(body, wbits=31) if gzip else body).decode()


@pytest.mark.parametrize("gzip", [False, True])
def test_a_snapshot_is_rendered_once_for_each_format_and_the_instruments_stay_current(gzip):
    service, snapshot = Service(), [({}, 7)]
    for calls, accept in enumerate(["", OPENMETRICS] * 3):
        families = PARSERS[accept](service.scrape(snapshot, accept, gzip))
        assert {s.name: s.value for found in families for s in found.samples} == {
            "m": 7,
            "calls_total": calls,
        }
        service.calls.inc()

    assert service.renderings == 2
    assert samples(service.scrape([({}, 8)], gzip=gzip), "m") == {(): 8}


def test_a_client_that_makes_up_versions_neither_fills_the_cache_nor_evicts_the_first_scraper():
    service, snapshot = Service(), [({}, 7)]
    service.scrape(snapshot, OPENMETRICS)
    for minor in (1, 2, 3, 1):
        service.scrape(snapshot, f"application/openmetrics-text;version=1.{minor}.0")
    service.scrape(snapshot, OPENMETRICS)
    assert service.renderings == 5


@pytest.mark.parametrize(("accept", "declared"), [("", "counter"), (OPENMETRICS, "unknown")])
def test_a_counter_without_the_total_suffix_keeps_its_name(accept, declared):
    scrape = Service("ENERGY", is_counter=True).scrape([({}, 7)], accept)
    assert scrape.startswith(f"# HELP ENERGY Help.\n# TYPE ENERGY {declared}\nENERGY 7.0\n")


def test_a_family_whose_values_are_all_unknown_is_left_out():
    assert Service().scrape([({}, None)]).startswith("# HELP calls_total")


@pytest.mark.parametrize("accept", PARSERS)
@given(text=st.text(st.characters()))
@example(text='\udcff"} 1\n# EOF\n\\')
def test_any_label_value_survives_a_scrape(accept, text):
    parsed, _ = PARSERS[accept](Service().scrape([(labels(a=text, b="x"), True)], accept))
    assert [(s.labels, s.value) for s in parsed.samples] == [
        ({"a": text.encode(errors="replace").decode(), "b": "x"}, 1)
    ]
