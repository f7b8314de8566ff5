"""The real `nearfit node` process, and the ways in which a user looks at it."""

import json
import subprocess
import sys
import urllib.error

from prometheus_client.parser import text_string_to_metric_families

from nearfit.simulation.process import NodeProcess
from tests.support.waiting import eventually

MEMORY = "nearfit.io/gpu-memory-gib"
PERCENT = "nearfit.io/gpu-percent"
COUNT = "nearfit.io/gpu-count"
HOST = "nearfit.io/numa-memory-gib"
WHOLE = "nvidia.com/gpu"
GIB = 1 << 30


def nearfit(*args, through=(), **options):
    command = [*through, sys.executable, "-m", "nearfit", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def samples(scrape, name, *keys):
    """Values by the given labels, which must tell the series apart."""
    families = text_string_to_metric_families(scrape)
    found = [s for family in families for s in family.samples if s.name in (f"nearfit_{name}", name)]
    labels = [tuple(s.labels[key] for key in keys) for s in found]
    assert len(set(labels)) == len(found)
    return {k[0] if len(keys) == 1 else k: s.value for k, s in zip(labels, found, strict=True)}


class Service(NodeProcess):
    def __init__(self, flags, log, env, command):
        super().__init__({key.replace("_", "-"): value for key, value in flags.items()}, log, env, command)

    def ready(self):
        eventually(self.is_ready, 60)
        return self

    def series(self, name, *keys):
        return samples(self.get("/metrics"), name, *keys)

    def wait_for_more(self, count, counter, *keys):
        """Until each series of the counter has grown by so much. It shows that a loop is still running."""
        before = eventually(lambda: self.series(counter, *keys))
        eventually(
            lambda: all(n >= before[key] + count for key, n in self.series(counter, *keys).items()), 60
        )

    def reconciles(self, times):
        """Until the node has reconciled so many more times, which takes at least a second each."""
        self.wait_for_more(times + 1, "reconcile_duration_seconds_count")

    def probe(self, route):
        try:
            assert self.get(route) == "ok\n"
        except urllib.error.HTTPError as error:
            assert error.code == 503
            return error.read().decode()
        return "ok\n"

    def is_ready(self):
        return self.probe("/readyz") == "ok\n"


class Node(Service):
    def __init__(self, flags, log, env, command="node"):
        super().__init__(
            {"metrics-address": "127.0.0.1:0", "sample-interval": "100ms"} | flags, log, env, command
        )
        self.state = flags.get("state-dir", "/var/lib/nearfit")

    def status(self):
        result = nearfit("status", "-o", "json", "--state-dir", self.state)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def checkpoint(self):
        with open(f"{self.state}/checkpoint.json") as file:
            return json.load(file)
