"""Finding room for a pod by ending others, in Gödel's phases."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import combinations, islice
from typing import NamedTuple

import numpy as np

from nearfit.model.allocation import Allocation
from nearfit.model.plan import Plan
from nearfit.model.request import PodRequest
from nearfit.model.units import PodUid
from nearfit.scheduler.framework.cover import container_gpus, fewest, lacking
from nearfit.scheduler.framework.framework import Attempt
from nearfit.scheduler.framework.nodes import View
from nearfit.scheduler.framework.plugins import FILTERS
from nearfit.scheduler.framework.pods import Pod
from nearfit.scheduler.framework.status import Status
from nearfit.scheduler.framework.table import Mask
from nearfit.scheduler.framework.victims import Rules, harm, protection, toll

MOST_CANDIDATES = 32
# Until the watch shows the victims ending, a second search would take others.
SETTLING_SECONDS = 5
_MOST_PLANS = 70


class Candidate(NamedTuple):
    node: str
    victims: list[Pod]
    """Empty if pods that are already ending leave room enough."""
    allocation: Allocation | None


def find_candidate(
    attempt: Attempt, offered: Mask, rules: Rules, most: int = MOST_CANDIDATES
) -> Candidate | None:
    """ClusterPrePreempting, then each node's phases."""
    cycle, table = attempt.cycle, attempt.cycle.table
    if not cycle.pod.may_preempt or attempt.status.failed:
        return None
    # NodePrePreempting.
    cheapest = (
        table.cheapest_of_all
        if FILTERS["Resources"] in attempt.filters and not rules.only_waits
        else table.cheapest
    )
    columns = np.flatnonzero(offered & (cheapest < cycle.pod.priority) & attempt.if_empty())
    cheapest_first = columns[np.lexsort((-table.gpus_free[columns], cheapest[columns]))]
    searched = attempt.effort.in_turn(cheapest_first.tolist())
    found = _least_harmful((on_node(attempt, table.view(column), rules) for column in searched), most)
    if found:
        attempt.effort.progress.searched = 0
    return found


def amend(attempt: Attempt, proposed: Mapping[int, Collection[PodUid]], rules: Rules) -> Candidate | None:
    """The best of kube-scheduler's candidates. Its victims stay if it may have its own need of them."""
    pod, table = attempt.cycle.pod, attempt.cycle.table

    def amended(column: int) -> Candidate | None:
        view = table.view(column)
        if pod.limits and not pod.has_other_needs:
            found = on_node(attempt, view, rules)
            if found is None or found.victims or view.leaving:
                return found
        theirs = [
            view.pods[uid] for uid in proposed[column] if uid in view.pods and not view.pods[uid].terminating
        ]
        if any(protection(victim, pod, rules) for victim in theirs):
            return None
        found = on_node(attempt, view.minus({victim.uid for victim in theirs}), rules)
        if found is None or not (
            victims := toll(list({p.uid: p for p in (*theirs, *found.victims)}.values()), pod, rules)
        ):
            return None
        return found._replace(victims=sorted(victims, key=lambda victim: -victim.priority))

    return _least_harmful(map(amended, attempt.effort.in_turn(list(proposed)))) if pod.may_preempt else None


def _least_harmful(found: Iterable[Candidate | None], most: int = MOST_CANDIDATES) -> Candidate | None:
    """CandidatesSorting."""
    return min(islice(filter(None, found), most), key=lambda c: harm(c.victims), default=None)


def on_node(attempt: Attempt, view: View, rules: Rules) -> Candidate | None:
    pod, request = attempt.cycle.pod, attempt.cycle.request
    view = view.minus(view.leaving)
    if not isinstance(outcome := attempt.what_if(view, (), request), Status):
        return Candidate(view.node.name, [], outcome)
    # VictimSearching.
    takable = [other for other in view.pods.values() if not protection(other, pod, rules)]
    if not takable or isinstance(attempt.what_if(view, takable, request), Status):
        return None
    emptied, offers = (
        view.minus({other.uid for other in takable}),
        [(other, container_gpus(view, other)) for other in takable],
    )
    options = []
    for allocation in _placements(attempt, emptied, view):
        # PostVictimSearching: each budget counts the victims already taken.
        if (
            victims := fewest(lacking(view, pod, allocation), offers, lambda some: toll(some, pod, rules))
        ) is not None:
            options.append((victims, allocation))
    # NodePostPreempting: every plugin must agree that they are enough.
    for victims, allocation in sorted(options, key=lambda option: (len(option[0]), harm(option[0]))):
        if not isinstance(outcome := attempt.what_if(view, victims, _pinned_to(request, allocation)), Status):
            return _without_needless(attempt, view, Candidate(view.node.name, victims, outcome), rules)
    return None


def _without_needless(attempt: Attempt, view: View, found: Candidate, rules: Rules) -> Candidate:
    """Another placement may spare some. The highest priorities are reprieved first, and come first."""
    victims, allocation = sorted(found.victims, key=lambda victim: -victim.priority), found.allocation
    for victim in list(victims) if len(victims) > 1 else ():
        rest = [other for other in victims if other is not victim]
        if toll(rest, attempt.cycle.pod, rules) == rest:
            outcome = attempt.what_if(view, rest, _pinned_to(attempt.cycle.request, allocation))
            victims, allocation = (victims, allocation) if isinstance(outcome, Status) else (rest, outcome)
    return Candidate(found.node, victims, allocation)


def _pinned_to(request: PodRequest | None, allocation: Allocation | None) -> PodRequest | None:
    return (
        replace(request, options=replace(request.options, plan=Plan.of(allocation)))
        if request and allocation
        else request
    )


def _placements(attempt: Attempt, emptied: View, now: View) -> Iterator[Allocation | None]:
    """Ways to place the pod if all that may go were gone. Each has its own victims."""
    request, machine = attempt.cycle.request, emptied.state.machine
    if request is None:
        yield None
        return
    choices: list[PodRequest] = [request]
    if not request.slices:
        plans = (Plan({}, {node: request.host_memory}) for node in machine.node)
        choices += [replace(request, options=replace(request.options, plan=plan)) for plan in plans]
    # Not every set of GPUs is tried, so the emptiest come first.
    emptiest = sorted(machine.gpu, key=lambda uuid: now.state.load(uuid).tenants)
    allowed = [uuid.lower() for uuid in emptiest if request.options.allows(uuid)]
    counts = range(request.slices[0].gpus, request.most_gpus + 1) if request.slices else ()
    subsets = (frozenset(some) for count in counts for some in combinations(allowed, count))
    choices += [
        replace(request, options=replace(request.options, only=only)) for only in islice(subsets, _MOST_PLANS)
    ]
    seen: list[Allocation] = []
    for choice in choices:
        if seen and attempt.effort.is_late:
            return
        if isinstance(allocation := attempt.settle(emptied, choice), Allocation) and allocation not in seen:
            seen.append(allocation)
            yield allocation
