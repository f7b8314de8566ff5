"""Tries each pod of a trace once. No pod ends or moves, and a pod that fits nowhere is dropped."""

import random
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from nearfit.model.errors import NearfitError
from nearfit.model.policies import POLICIES
from nearfit.model.units import PodUid
from nearfit.scheduler.framework.cycle import Profile, SchedulingCycle
from nearfit.scheduler.framework.node_info import Node, NodeInfo
from nearfit.scheduler.framework.node_table import NodeTable
from nearfit.scheduler.framework.pods import Pod
from nearfit.scheduler.framework.request_histogram import RequestHistogram
from nearfit.simulation.trace import MOST_PODS, capacity, gpu_count, gpu_demand


class Order(NamedTuple):
    nodes: Sequence[Node]
    pods: Sequence[Pod]


class Placement(NamedTuple):
    pod: Pod
    node: str = ""
    """This is empty if the pod was dropped."""
    gpus: tuple[int, ...] = ()


def shuffled(trace: Order, seed: int, load: int) -> Order:
    """Shuffles the trace, and repeats or drops pods until they request `load` percent of the GPUs."""
    chance, target = random.Random(seed), capacity(trace.nodes) * load // 100
    listed = sorted(trace.pods, key=lambda pod: pod.name)
    pods, asked = chance.sample(listed, len(listed)), sum(map(gpu_demand, listed))
    if target * len(listed) > asked * MOST_PODS:
        raise NearfitError(
            f"these pods ask for so little GPU that a load of {load}% takes over {MOST_PODS:,} of them. "
            "Lower --load, or use --in-order."
        )
    if asked > target:
        while asked > target:
            asked -= gpu_demand(pods.pop())
    else:
        # As in the published method, the test counts only one of the pod's GPUs.
        while asked + gpu_demand(pod := chance.choice(listed)) // max(1, gpu_count(pod)) <= target:
            pods.append(pod)
            asked += gpu_demand(pod)
    nodes = sorted(trace.nodes, key=lambda node: node.name)
    return Order(chance.sample(nodes, len(nodes)), pods)


def replay(order: Order, policy: str) -> Iterator[Placement]:
    """The plugins know only the pods that have arrived so far."""
    profile, histogram = Profile(scorers=POLICIES[policy]), RequestHistogram()
    table = NodeTable(NodeInfo.of(node, ()) for node in order.nodes)
    for number, listed in enumerate(order.pods):
        histogram.observe(pod := replace(listed, uid=PodUid(str(number))))
        cycle = SchedulingCycle(profile, pod, table, histogram)
        if (choice := next(cycle.choices(cycle.filter(table.alive)), None)) is None:
            yield Placement(pod)
            continue
        info = table.info(choice.column)
        table.put(info.plus(pod, choice.allocation))
        uuids = (*choice.allocation.loads, *choice.allocation.whole_gpus) if choice.allocation else ()
        yield Placement(
            pod, info.node.name, tuple(sorted(info.state.machine.gpu[uuid].index for uuid in uuids))
        )


@dataclass(frozen=True, slots=True)
class Outcome:
    curve: dict[int, float]
    """The allocated GPU capacity at each load. Both are percentages of all GPUs."""
    final: float
    offered: Counter[int]
    placed: Counter[int]
    """These count pods by their number of GPUs."""

    @classmethod
    def of(cls, nodes: Iterable[Node], placements: Iterable[Placement]) -> "Outcome":
        whole, asked, given = capacity(nodes), 0, 0
        steps: dict[int, list[float]] = {}
        offered, placed = Counter[int](), Counter[int]()
        for pod, node, _ in placements:
            asked, given = asked + gpu_demand(pod), given + gpu_demand(pod) * bool(node)
            offered[gpu_count(pod)] += 1
            placed[gpu_count(pod)] += bool(node)
            steps.setdefault(round(100 * asked / whole), []).append(100 * given / whole)
        curve = {load: statistics.fmean(ratios) for load, ratios in steps.items()}
        return cls(curve, 100 * given / whole, offered, placed)

    def at(self, load: int) -> float:
        """On a small cluster one pod can step over a load, and the last figure before it is then used."""
        return (
            self.curve[below]
            if (below := max((n for n in self.curve if n <= load), default=-1)) >= 0
            else 0.0
        )
