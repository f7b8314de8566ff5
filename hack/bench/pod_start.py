"""From a pod's creation to its first instruction, with a pinned slice and without. Run it in the lab."""

import argparse
import os
import random
import statistics
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path

from hack.bench.common import at_most, eight_gpus, for_the_record
from nearfit.kube.client import ApiServer
from tests.support.cluster import Cluster, container, pod
from tests.support.node import HOST, MEMORY, PERCENT
from tests.support.standin import StandIn
from tests.support.waiting import eventually

PODS = "/api/v1/namespaces/default/pods"
KINDS = {"plain": {"memory": "64Mi"}, "sliced": {MEMORY: 19, PERCENT: 25, HOST: 1}}


def start_one(server, name, limits):
    """The runtime stamps the container's first line of output."""
    manifest, logs = (
        pod(name, container(limits, script="echo started"), restartPolicy="Never"),
        Path("/var/log/pods"),
    )
    began = time.time()
    server.send("create pods", PODS, manifest)
    time.sleep(0.5)
    line = eventually(lambda: "".join(log.read_text() for log in logs.glob(f"default_{name}_*/main/0.log")))
    server.send("delete pods", f"{PODS}/{name}", {})
    eventually(lambda: not server.list_all(PODS, "", bytes)[0])
    return datetime.fromisoformat(line.split()[0]).timestamp() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=50)
    rounds, chance = parser.parse_args().rounds, random.Random(1)
    library = Path(os.environ.get("LAB_TOOLS", Path.home() / ".cache/nearfit-lab")) / "nvml"
    times = {kind: [] for kind in KINDS}
    with tempfile.TemporaryDirectory() as directory:
        cluster = Cluster(Path(directory), StandIn(library, Path(directory, "gpus.txt")))
        cluster.standin.describe(*eight_gpus())
        server = ApiServer.required(os.environ)
        try:
            cluster.start_node()
            cluster.wait_for_allocatable({MEMORY: 632})
            for number in range(rounds):
                for kind, limits in KINDS.items():
                    # The kubelet's loops tick in step with the last pod's end, unless this pause varies.
                    time.sleep(chance.uniform(0, 0.3))
                    times[kind].append(start_one(server, f"{kind}-{number}", limits))
            calls = cluster.node.series("kubelet_call_duration_seconds_sum", "resource", "method")
        finally:
            cluster.node.kill()
    print("From a pod's creation to its first instruction")
    plain, sliced = map(statistics.median, times.values())
    met = at_most("a pinned slice / a plain pod", sliced, plain, 1.05)
    for_the_record("the mean time in nearfit's calls / a plain pod", sum(calls.values()) / rounds, plain)
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
