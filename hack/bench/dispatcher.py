"""The queue's operations and a gang's plan, with no I/O."""

import math
import random
import statistics

from hack.bench.common import at_most, in_turns, timed
from hack.bench.extender import eight_gpus
from nearfit.model.state import NodeState
from nearfit.scheduler.framework.cycle import Profile
from nearfit.scheduler.framework.node_info import Node
from nearfit.scheduler.queue.assignment import plan
from nearfit.scheduler.queue.sorted_queue import Position, Queue
from tests.support.node import GIB
from tests.support.scheduling import cache_of, pod

# A logarithm gives a ratio of 1.25. This allows for the larger queue's CPU cache misses.
_SLACK = 1.2


def _turnover(size):
    chance, queue, numbers = random.Random(1), Queue(), iter(range(10**9))

    def add():
        position = Position(-chance.randrange(3), chance.random(), number := next(numbers))
        queue.add(
            number,
            position,
            namespace := f"team-{chance.randrange(100)}",
            (position.rank, chance.randrange(10)),
        )
        return namespace

    def work():
        for _ in range(1000):
            queue.add_share(add(), 1)
            queue.remove(queue.first())

    for _ in range(size):
        add()
    return work


def queue():
    print("1,000 times: add a pod, change a share, take the first; 100 namespaces with 30 shapes each")
    goal = round(_SLACK * math.log(100_000, 10_000), 2)
    return [at_most("100,000 waiting / 10,000", *in_turns(31, _turnover(100_000), _turnover(10_000)), goal)]


def gangs():
    print("Planning and reserving 64 pods on 5,000 nodes")
    chance, met = random.Random(1), []
    cache = cache_of(
        *(Node(f"n{n}", 128_000, 1024 * GIB, state=NodeState(eight_gpus(chance))) for n in range(5000))
    )
    for number in range(2500):
        cache.set_pod(pod(f"old-{number}", chance.randint(1, 79), on=f"n{chance.randrange(5000)}"))

    def seconds(workloads):
        def work():
            for workload in workloads:
                for assignment in plan(Profile(), cache, workload, {}):
                    cache.reserve(*assignment, 0)

        assert len(cache.table) and not cache.reservations
        took = timed(work)
        assert len(cache.reservations) == 64
        cache.expire(1)
        return took

    for what, sizes in {
        "19 GiB": (19, 25, 1, 16),
        "one GPU": (79, 100, 1, 64),
        "8 GPUs": (79, 100, 8, 800),
    }.items():
        pods = [pod(f"new-{number}", *sizes, cpu=1) for number in range(64)]
        rows = [(seconds([pods]), seconds([[one] for one in pods])) for _ in range(9)]
        met.append(
            at_most(f"{what} each, as a gang / singly", *map(statistics.median, zip(*rows, strict=True)), 1)
        )
    return met
