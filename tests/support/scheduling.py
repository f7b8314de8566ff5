"""Short ways to write the scheduler's values, and to ask its framework. Sizes are in GiB."""

import json
from dataclasses import replace

from nearfit.model.machine import Pool
from nearfit.model.policies import DEFAULT_POLICY, POLICIES
from nearfit.model.state import NodeState
from nearfit.scheduler.cache.cluster import Cache
from nearfit.scheduler.framework.cycle import Profile, SchedulingCycle
from nearfit.scheduler.framework.node_info import Node
from nearfit.scheduler.framework.pods import Pod
from tests.support.node import COUNT, GIB, HOST, MEMORY, PERCENT, WHOLE
from tests.support.values import machine, where


def node(name, gpus=(), cpu=64, **options):
    """A GPU is its size, on NUMA node 0, or its size and its NUMA node."""
    gpus = [(gpu, 0) if isinstance(gpu, int) else gpu for gpu in gpus]
    return Node(name, cpu * 1000, 512 * GIB, state=NodeState(machine(gpus, **options)))


def in_pool(on, pool=Pool.AUTO):
    return replace(on, gpus=tuple(replace(gpu, pool=pool) for gpu in on.gpus))


def pooled(name, gpus, **options):
    """A node whose GPUs are in one pool. Its status counts no whole GPU, which must not matter."""
    plain = node(name, gpus, **options)
    return replace(plain, state=NodeState(in_pool(plain.state.machine)))


def pod(name="new", gib=0, percent=0, gpus=1, host=0, cpu=0, on="", options=None, whole=0, **fields):
    """`on` is its node, or `node/GPU`, or for whole GPUs `node/GPU,GPU`."""
    amounts = {MEMORY: gib * gpus, PERCENT: percent * gpus, COUNT: gpus if gib or percent else 0}
    amounts |= {HOST: host, WHOLE: whole}
    limits = {key: amount for key, amount in amounts.items() if amount}
    where_to, _, gpu = on.partition("/")
    options = (options or {}) | ({"gpu-uuid": f"GPU-{gpu}"} if gpu else {})
    annotations = {f"nearfit.io/{key}": text for key, text in options.items()}
    if whole and gpu:
        plan = {"gpus": {WHOLE: [f"GPU-{n}" for n in gpu.split(",")]}, "numa": {}}
        annotations = {"nearfit.io/plan": json.dumps(plan)}
    fields = {"limits": {"main": limits} if limits else {}, "annotations": annotations} | fields
    return Pod(name, fields.pop("namespace", "default"), name, where_to, cpu * 1000, **fields)


def cache_of(*things):
    cache = Cache()
    for thing in things:
        (cache.set_node if isinstance(thing, Node) else cache.set_pod)(thing)
    return cache


def cycle_for(cache, new, policy=DEFAULT_POLICY, **profile):
    return SchedulingCycle(
        Profile(**{"scorers": POLICIES[policy]} | profile), new, cache.table, cache.histogram
    )


def ranking(cache, new, policy=DEFAULT_POLICY):
    """Returns the GPUs that the pod would get on each node that fits, best node first."""
    with cache.snapshot_for(new) as table:
        tried = cycle_for(cache, new, policy)
        assert not tried.status.failed, tried.status
        choices = tried.choices(tried.filter(table.alive))
        return {
            table.info(column).node.name: allocation and where(allocation)[0]
            for column, allocation in choices
        }


def best(cache, new, policy=DEFAULT_POLICY):
    return next(iter(ranking(cache, new, policy).items()), None)
