"""How many pods fail admission while the chart is upgraded. It runs inside hack/lab/cluster.

The GPUs are divided by a list, so that no pod fails because one of the other kind took its GPU.
"""

import argparse
import collections
import itertools
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from nearfit.kube.client import ApiServer
from tests.support.chart import OURS, install, load_images, values_for
from tests.support.cluster import Cluster, container, kubectl, pod
from tests.support.node import MEMORY, WHOLE
from tests.support.standin import StandIn, gpu
from tests.support.waiting import eventually

KINDS = {"whole": {WHOLE: 1}, "slice": {MEMORY: 4}}
ALLOCATABLE = {WHOLE: 6, MEMORY: 158}


def roll_out(values):
    install(values, "--wait=hookOnly")
    kubectl("rollout", "status", *OURS, "ds/nearfit", "--timeout=300s")


def stream(lab, rate, during):
    """Creates short pods of each kind in turn for as long as `during` runs. Returns how they ended."""
    server, began = ApiServer.required(os.environ), time.monotonic()
    with ThreadPoolExecutor(1) as pool:
        work = pool.submit(during)
        for number, (kind, limits) in enumerate(itertools.cycle(KINDS.items())):
            if work.done():
                break
            body = pod(f"{kind}-{number}", container(limits, script="true"), restartPolicy="Never")
            server.send("create pods", "/api/v1/namespaces/default/pods", body)
            time.sleep(max(0, began + (number + 1) / rate - time.monotonic()))
        work.result()

    def ended():
        pods = lab.pods()
        return all(found["status"]["phase"] in ("Succeeded", "Failed") for found in pods.values()) and pods

    pods = eventually(ended, 300)
    kubectl("delete", "--raw", "/api/v1/namespaces/default/pods")
    return [(name.partition("-")[0], found["status"]) for name, found in pods.items()]


def report(what, results):
    failed = collections.Counter(
        f"{kind} with {status.get('reason', 'an error in its container')}"
        for kind, status in results
        if status["phase"] == "Failed"
    )
    details = "".join(f"\n    {count} {cause}" for cause, count in sorted(failed.items()))
    print(f"  {what}: {failed.total()} of {len(results)} pods failed{details}", flush=True)


def measure(lab, rate, upgrades):
    values = values_for(lab.standin) | {"config.whole-gpus": list(range(ALLOCATABLE[WHOLE]))}
    print(f"{rate:g} pods a second, whole GPUs and slices in turn, with the stock scheduler")
    for surge in (0, 1):
        roll_out(values | {"maxSurge": surge})
        results = []
        for number in range(upgrades):
            lab.wait_for_allocatable(ALLOCATABLE)
            changed = values | {"maxSurge": surge, "image.tag": "21"[number % 2]}

            def upgrade(changed=changed):
                time.sleep(2)
                roll_out(changed)
                # With maxSurge, the rollout counts as done while the old pod is still ending.
                eventually(
                    lambda: len(json.loads(kubectl("get", "pods", *OURS, "-o=json"))["items"]) == 1, 60
                )
                time.sleep(2)

            results += stream(lab, rate, upgrade)
        report(f"{upgrades} upgrades with maxSurge: {surge}", results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=float, default=2, help="pods a second")
    parser.add_argument("--upgrades", type=int, default=5, help="how many to make with and without maxSurge")
    args = parser.parse_args()
    if not 0 < args.rate <= 100 or args.upgrades < 1:
        parser.error("--rate must be above 0 and at most 100, and --upgrades at least 1")
    if os.environ.get("KUBECONFIG") != f"{os.environ.get('LAB')}/kubeconfig":
        sys.exit("This installs the chart and creates pods, so it runs only inside hack/lab/cluster.")
    tools = Path(os.environ.get("LAB_TOOLS", Path.home() / ".cache/nearfit-lab"))
    load_images(tools)
    with tempfile.TemporaryDirectory() as directory:
        standin = StandIn(tools / "nvml", Path(directory, "gpus.txt"))
        standin.describe(*map(gpu, range(8)))
        measure(Cluster(Path(directory), standin), args.rate, args.upgrades)


if __name__ == "__main__":
    main()
