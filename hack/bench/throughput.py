"""Pods per second through the real kube-scheduler. It runs inside hack/lab/cluster."""

import collections
import contextlib
import itertools
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

import msgspec

from hack.bench.common import judge
from hack.bench.extender import echo, eight_gpus
from nearfit.kube.client import ApiServer
from tests.support.node import HOST, MEMORY
from tests.support.scheduler import (
    GATED,
    Scheduler,
    create_all,
    kube_scheduler,
    node_object,
    our_pod,
    remove_made_up,
)
from tests.support.waiting import eventually

NODES, PODS, ROUNDS = 1213, 1000, 3


def make_nodes():
    chance, later = random.Random(1), time.time() + 3600
    create_all(node_object(f"gpu-node-{n:05}", eight_gpus(chance), later) for n in range(NODES))


def make_pods(**fields):
    chance = random.Random(1)
    create_all(our_pod(f"p{n}", {MEMORY: chance.randint(1, 79), HOST: 8}, **fields) for n in range(PODS))


def until_all_are_bound():
    """Returns the pods bound per second, from the first binding on."""
    server, began, bound = ApiServer.required(os.environ), None, 0
    query = {"watch": "true", "fieldSelector": "spec.nodeName!=", "timeoutSeconds": 300}
    with server.request("watch", "GET", "/api/v1/pods", params=query, timeout=120) as response:
        for line in response.iter_lines():
            began = began or time.perf_counter()
            bound += msgspec.json.decode(line)["type"] == "ADDED"
            if bound == PODS:
                return PODS / (time.perf_counter() - began)
    raise SystemExit(f"only {bound} pods were bound")


def rate(directory, url, *, binds=True):
    def change(config):
        config["clientConnection"] |= {"qps": 10_000, "burst": 10_000}
        config["extenders"][0] |= {"urlPrefix": url} | ({} if binds else {"bindVerb": "", "preemptVerb": ""})

    with kube_scheduler(directory, change):
        return until_all_are_bound()


def with_echo(directory):
    with echo() as url:
        return rate(directory, url, binds=False)


def with_ours(directory, planners=0):
    """Until kube-scheduler comes, the dispatcher releases only its first 64 pods."""
    with contextlib.ExitStack() as stack:

        def start(name, **flags):
            stack.callback((process := Scheduler(directory / name, {}, **flags)).kill)
            return process.ready()

        for number in range(planners):
            start(f"planner-{number}", role="planner", partition_nodes="true")
        ours = start("leader", listen="127.0.0.1:9481")
        eventually(lambda: ours.series("dispatcher_planners")[()] == planners)
        found = rate(directory, ours.url())
        return found, ours.series("dispatcher_dispatches_total", "planner", "result")


def run():
    print(f"The real kube-scheduler, {NODES:,} node objects and {PODS:,} waiting pods: pods a second")
    make_nodes()
    rates, plans = collections.defaultdict(list), collections.defaultdict(collections.Counter)
    with tempfile.TemporaryDirectory() as name:
        for _, case in itertools.product(range(ROUNDS), ("echo", "ungated", 0, 1, 2)):
            make_pods(**{} if case in ("echo", "ungated") else GATED)
            if case == "echo":
                found = with_echo(Path(name))
            else:
                found, counts = with_ours(Path(name), 0 if case == "ungated" else case)
                plans[case].update(counts)
            rates[case].append(found)
            remove_made_up(nodes=False)
    remove_made_up()
    median = {case: statistics.median(some) for case, some in rates.items()}

    def share(what, above, below, goal):
        figure = f"{median[above]:.0f} / {median[below]:.0f} = {median[above] / median[below]:.0%}"
        return judge(what, figure, f"at least {goal:.0%}", median[above] >= goal * median[below])

    met = [share("ours / the echo's", "ungated", "echo", 0.8), share("gated / ungated", 0, "ungated", 0.7)]
    for count in (1, 2):
        good, stale = plans[count]["remote", "reserved"], plans[count]["remote", "stale"]
        print(f"  gated, {count} planners: {median[count]:.0f}; stale plans {stale / (good + stale):.0%}")
    return met
