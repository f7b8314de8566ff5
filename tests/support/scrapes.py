"""Scrapes of a real process in each of the formats that Prometheus asks for."""

import gzip
import re
import urllib.request

from prometheus_client.openmetrics import parser as openmetrics
from prometheus_client.parser import text_string_to_metric_families

OPENMETRICS = "application/openmetrics-text;version=1.0.0,text/plain;version=0.0.4;q=0.5,*/*;q=0.1"


def scrape(service, accept):
    """Returns the content type and the text of a compressed scrape."""
    headers = {"Accept": accept, "Accept-Encoding": "gzip"}
    request = urllib.request.Request(f"{service.url()}/metrics", headers=headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        assert response.headers["Content-Encoding"] == "gzip"
        return response.headers["Content-Type"], gzip.decompress(response.read()).decode()


def series_in_both_formats(service):
    """Returns each series' name and labels in the text format, and in OpenMetrics by its strict parser."""
    content_type, body = scrape(service, OPENMETRICS)
    assert content_type.startswith("application/openmetrics-text")
    # The text parser adds _total to a counter's name if it has seen the type.
    text = re.sub(r"(?m)^#.*\n", "", service.get("/metrics"))
    return [
        {(sample.name, frozenset(sample.labels.items())) for family in families for sample in family.samples}
        for families in (
            text_string_to_metric_families(text),
            openmetrics.text_string_to_metric_families(body),
        )
    ]
