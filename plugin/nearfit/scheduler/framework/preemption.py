"""Finds the victims whose eviction lets a pod fit. The phases have the Gödel scheduler's names."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import combinations, islice
from typing import NamedTuple

import numpy as np

from nearfit.model import names
from nearfit.model.allocation import Allocation
from nearfit.model.plan import Plan
from nearfit.model.request import PodRequest
from nearfit.model.units import PodUid
from nearfit.scheduler.framework.cycle import SchedulingCycle
from nearfit.scheduler.framework.node_info import NodeInfo
from nearfit.scheduler.framework.node_table import Mask
from nearfit.scheduler.framework.plugins import FILTERS
from nearfit.scheduler.framework.pods import Pod
from nearfit.scheduler.framework.status import Status
from nearfit.scheduler.framework.victim_search import fewest, resources_held, shortfall
from nearfit.scheduler.framework.victims import PreemptionRules, protection, victim_cost, with_collateral

MOST_CANDIDATES = 32
# Until the watch shows the victims terminating, a second search would choose more victims.
SETTLING_SECONDS = 5
_MOST_PLANS = 70


class Candidate(NamedTuple):
    node: str
    victims: list[Pod]
    """This is empty if the pods that are already terminating free enough."""
    allocation: Allocation | None


def find_candidate(
    cycle: SchedulingCycle, offered: Mask, rules: PreemptionRules, most: int = MOST_CANDIDATES
) -> Candidate | None:
    """ClusterPrePreempting checks that the pod may preempt. Each node's phases follow."""
    context, table = cycle.context, cycle.context.table
    if not context.pod.may_preempt or cycle.status.failed:
        return None
    # NodePrePreempting: only a node with a pod of lower priority is searched.
    lowest_priority = (
        table.lowest_priority_of_all
        if FILTERS["Resources"] in cycle.filters and not rules.only_waits
        else table.lowest_priority
    )
    columns = np.flatnonzero(offered & (lowest_priority < context.pod.priority) & cycle.if_empty())
    ordered = columns[np.lexsort((-table.gpus_free[columns], lowest_priority[columns]))]
    searched = cycle.search_budget.within_budget(ordered.tolist())
    found = _least_harmful((on_node(cycle, table.info(column), rules) for column in searched), most)
    if found:
        cycle.search_budget.progress.searched = 0
    return found


def amend(
    cycle: SchedulingCycle, proposed: Mapping[int, Collection[PodUid]], rules: PreemptionRules
) -> Candidate | None:
    """Picks the best of kube-scheduler's candidate nodes.

    kube-scheduler's victims are kept if it may need them for a reason that we cannot see.
    """
    pod, table = cycle.context.pod, cycle.context.table

    def amended(column: int) -> Candidate | None:
        info = table.info(column)
        if pod.limits and not pod.has_other_needs:
            found = on_node(cycle, info, rules)
            if found is None or found.victims or info.terminating_pods:
                return found
        theirs = [
            info.pods[uid] for uid in proposed[column] if uid in info.pods and not info.pods[uid].terminating
        ]
        if any(protection(victim, pod, rules) for victim in theirs):
            return None
        found = on_node(cycle, info.minus({victim.uid for victim in theirs}), rules)
        if found is None or not (
            victims := with_collateral(
                list({p.uid: p for p in (*theirs, *found.victims)}.values()), pod, rules
            )
        ):
            return None
        return found._replace(victims=sorted(victims, key=lambda victim: -victim.priority))

    return (
        _least_harmful(map(amended, cycle.search_budget.within_budget(list(proposed))))
        if pod.may_preempt
        else None
    )


def _least_harmful(found: Iterable[Candidate | None], most: int = MOST_CANDIDATES) -> Candidate | None:
    """CandidatesSorting picks the candidate whose victims cost the least."""
    return min(islice(filter(None, found), most), key=lambda c: victim_cost(c.victims), default=None)


def on_node(cycle: SchedulingCycle, info: NodeInfo, rules: PreemptionRules) -> Candidate | None:
    pod, request = cycle.context.pod, cycle.context.request
    info = info.minus(info.terminating_pods)
    if not isinstance(outcome := cycle.what_if(info, (), request), Status):
        return Candidate(info.node.name, [], outcome)
    # VictimSearching: the pod must fit once every unprotected pod has gone.
    evictable = [other for other in info.pods.values() if not protection(other, pod, rules)]
    if not evictable or isinstance(cycle.what_if(info, evictable, request), Status):
        return None
    emptied, offers = (
        info.minus({other.uid for other in evictable}),
        [(other, resources_held(info, other)) for other in evictable],
    )
    options = []
    for allocation in _placements(cycle, emptied, info):
        # PostVictimSearching: each budget counts the victims already taken.
        if (
            victims := fewest(
                shortfall(info, pod, allocation), offers, lambda some: with_collateral(some, pod, rules)
            )
        ) is not None:
            options.append((victims, allocation))
    # NodePostPreempting: every plugin must agree that they are enough.
    for victims, allocation in sorted(options, key=lambda option: (len(option[0]), victim_cost(option[0]))):
        if not isinstance(outcome := cycle.what_if(info, victims, _pinned_to(request, allocation)), Status):
            return _without_needless(cycle, info, Candidate(info.node.name, victims, outcome), rules)
    return _with_waiting_pods(cycle, info, rules)


def _with_waiting_pods(cycle: SchedulingCycle, info: NodeInfo, rules: PreemptionRules) -> Candidate | None:
    """A pod that waits on the node has no allocation, but holds device IDs and would take what is freed."""
    pod = cycle.context.pod
    waiting = [other for other in info.waiting_pods if not protection(other, pod, rules)]
    if not waiting or not (found := on_node(cycle, info.minus({other.uid for other in waiting}), rules)):
        return None
    victims = with_collateral(
        list({other.uid: other for other in (*waiting, *found.victims)}.values()), pod, rules
    )
    return _without_needless(cycle, info, found._replace(victims=victims), rules) if victims else None


def _without_needless(
    cycle: SchedulingCycle, info: NodeInfo, found: Candidate, rules: PreemptionRules
) -> Candidate:
    """Spares the victims that turn out not to be needed, starting with the highest priority."""
    victims, allocation = sorted(found.victims, key=lambda victim: -victim.priority), found.allocation
    for victim in list(victims) if len(victims) > 1 else ():
        rest = [other for other in victims if other is not victim]
        if with_collateral(rest, cycle.context.pod, rules) == rest:
            outcome = cycle.what_if(info, rest, _pinned_to(cycle.context.request, allocation))
            victims, allocation = (victims, allocation) if isinstance(outcome, Status) else (rest, outcome)
    return Candidate(found.node, victims, allocation)


def _pinned_to(request: PodRequest | None, allocation: Allocation | None) -> PodRequest | None:
    return (
        replace(request, options=replace(request.options, plan=Plan.of(allocation)))
        if request and allocation
        else request
    )


def _placements(cycle: SchedulingCycle, emptied: NodeInfo, now: NodeInfo) -> Iterator[Allocation | None]:
    """Yields ways to place the pod if every evictable pod were gone. Each way has its own victims."""
    request, machine = cycle.context.request, emptied.state.machine
    if request is None or not (cycle.context.pod.needs_node_state or now.node.has_one_pool):
        yield None
        return
    choices: list[PodRequest] = [request]
    if request.host_memory and not request.slices:
        plans = (Plan({}, {node: request.host_memory}) for node in machine.node)
        choices += [replace(request, options=replace(request.options, plan=plan)) for plan in plans]
    # Not every set of GPUs is tried, so the emptiest come first.
    emptiest = sorted(machine.gpu, key=lambda uuid: now.state.load(uuid).tenants)
    if (count := cycle.context.pod.whole_gpus) and now.node.has_one_pool:
        idle = sorted(emptied.state.idle_gpus(), key=emptiest.index)
        plans = (Plan({names.WHOLE_GPU: some}) for some in islice(combinations(idle, count), _MOST_PLANS))
        choices += [replace(request, options=replace(request.options, plan=plan)) for plan in plans]
    allowed = [uuid.lower() for uuid in emptiest if request.options.allows(uuid)]
    counts = range(request.slices[0].gpus, request.most_gpus + 1) if request.slices else ()
    subsets = (frozenset(some) for count in counts for some in combinations(allowed, count))
    choices += [
        replace(request, options=replace(request.options, only=only)) for only in islice(subsets, _MOST_PLANS)
    ]
    seen: list[Allocation] = []
    for choice in choices:
        if seen and cycle.search_budget.is_late:
            return
        if isinstance(allocation := cycle.place_on(emptied, choice), Allocation) and allocation not in seen:
            seen.append(allocation)
            yield allocation
