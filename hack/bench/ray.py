"""The Ray exporter's scrapes and memory, as ratios in one run. Each job has a cluster and two pods."""

import contextlib
import http.client
import select
import statistics
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from hack.bench.common import at_most, in_turns, judge, timed
from tests.support.api_server import ApiServer
from tests.support.node import MEMORY, PERCENT
from tests.support.ray import KINDS, RayExporter, condition, pod_labels, stamp, stored
from tests.support.scheduler import stored_pod
from tests.support.waiting import eventually

CHURN = 30_000
# This allows for the machine's noise, and for CPU caches that the larger case does not fit in.
_SLACK = 1.2
_PROBE_PAUSE = 0.02
SCRAPES = 7


def put_job(api, number, *, there=True):
    name, own = f"job-{number}", {"namespace": f"team-{number % 20}"}
    status = {"jobDeploymentStatus": "Complete", "startTime": stamp(1000), "endTime": stamp(1000 + number)}
    provisioned = {"conditions": [condition("RayClusterProvisioned", since=1000 + number)]}
    objects = [
        stored("RayJob", name, status, **own),
        stored("RayCluster", f"{name}-c", provisioned, made_by=("RayJob", name), **own),
    ]
    for index in range(2):
        objects.append(
            stored_pod(
                f"{name}-{index}", {MEMORY: 9, PERCENT: 25}, labels=pod_labels(f"{name}-c"), nodeName="n"
            )
        )
        objects[-1]["metadata"] |= own | {"creationTimestamp": stamp(time.time() - number)}
    for found in objects:
        api.put(f"{found['kind'].lower()}s", found["metadata"]["name"], found if there else None)


@contextlib.contextmanager
def exporting(jobs):
    with tempfile.TemporaryDirectory() as directory, contextlib.closing(ApiServer(Path(directory))) as api:
        api.objects |= {f"{kind.lower()}s": {} for kind in KINDS}
        for number in range(jobs):
            put_job(api, number)
        exporter = RayExporter(Path(directory, "log"), api.env)
        try:
            yield exporter.ready(), api
        finally:
            exporter.kill()


def mib(exporter):
    return psutil.Process(exporter.child.pid).memory_info().rss / 2**20


def probe_during_scrapes(exporter):
    """Compares the median probe while a scrape is rendered with the median probe between scrapes."""
    address = urlsplit(exporter.url())

    def request(route):
        connection = http.client.HTTPConnection(address.hostname, address.port, timeout=300)
        connection.request("GET", route)
        return connection

    def probe():
        def ask():
            with contextlib.closing(request("/readyz")) as connection:
                assert connection.getresponse().read() == b"ok\n"

        time.sleep(_PROBE_PAUSE)
        return timed(ask)

    idle, busy = [], []
    for _ in range(3):
        idle += [probe() for _ in range(50)]
        with contextlib.closing(request("/metrics")) as scrape:
            while not select.select([scrape.sock], [], [], 0)[0]:
                busy.append(probe())
            scrape.getresponse().read()
    met = at_most("a probe during a scrape of 10,000 jobs / idle", *map(statistics.median, (busy, idle)), 10)
    tail, slowest = 1000 * statistics.quantiles(busy, n=10)[-1], 1000 * max(busy)
    print(
        f"  of {len(busy)} such probes, nine in ten took under {tail:.1f} ms; the slowest, {slowest:.0f} ms"
    )
    return met


def main():
    with exporting(0) as (none, _), exporting(1000) as (small, api), exporting(10_000) as (large, _):

        def lists():
            return {
                k: n
                for k, n in small.series("api_requests_total", "request", "code").items()
                if "watch" not in k[0]
            }

        before = lists()
        times = in_turns(SCRAPES, *(lambda each=each: each.get("/metrics") for each in (large, small)))
        met = [at_most("a scrape, 10,000 jobs / 1,000", *times, 10 * _SLACK)]
        met.append(
            judge(
                f"API calls for {SCRAPES} scrapes",
                sum(lists().values()) - sum(before.values()),
                "none",
                lists() == before,
            )
        )
        met.append(probe_during_scrapes(large))
        many, few = mib(large) - mib(none), mib(small) - mib(none)
        figure = f"{many:.0f} / {few:.0f} MiB = {many / few:.1f}x, over {mib(none):.0f} MiB with none"
        met.append(judge("memory, 10,000 jobs / 1,000", figure, "at most 10x", many <= 10 * few))
        sizes = []
        for number in range(CHURN):
            put_job(api, number, there=False)
            put_job(api, number + 1000)
            if number % 500 == 0:
                eventually(lambda: f'pod="job-{number + 1000}-1"' in small.get("/metrics"))  # noqa: B023
                sizes.append(mib(small))
    quarter = len(sizes) // 4
    early, late = statistics.median(sizes[quarter : 2 * quarter]), statistics.median(sizes[-quarter:])
    what = f"memory over {CHURN:,} jobs, last quarter / second"
    met.append(judge(what, f"{late:.1f} / {early:.1f} MiB", "at most 1.03x", late <= 1.03 * early))
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
