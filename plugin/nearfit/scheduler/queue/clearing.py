"""The pods that must end for a whole unit to fit. If any of its pods would still lack room, none."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from nearfit.scheduler.framework.cluster import Cluster
from nearfit.scheduler.framework.framework import Attempt, Profile
from nearfit.scheduler.framework.pods import Pod
from nearfit.scheduler.framework.preemption import MOST_CANDIDATES, Candidate, find_candidate
from nearfit.scheduler.framework.table import Table
from nearfit.scheduler.framework.victims import Rules
from nearfit.scheduler.queue.placing import Shunned, Spot, allowed, size


class Clearing(NamedTuple):
    spots: list[Spot]
    victims: list[Pod]


def clear(
    profile: Profile, cluster: Cluster, pods: Sequence[Pod], shunned: Shunned, rules: Rules
) -> Clearing | None:
    """It counts as its lowest priority, and may preempt only if all its pods may."""
    priority = 2**31 if rules.only_waits else min(pod.priority for pod in pods)
    may_preempt = rules.only_waits or all(pod.may_preempt for pod in pods)
    if not may_preempt or cluster.table.cheapest_of_all.min() >= priority:
        return None
    found, most = Clearing([], []), max(1, MOST_CANDIDATES // len(pods))
    with cluster.seen_by(*pods) as table:
        for pod in sorted(pods, key=size, reverse=True):
            attempt = Attempt(profile, replace(pod, priority=priority, may_preempt=True), table, cluster.mix)
            mask = allowed(table, pod, shunned)
            used = table.mask([table.columns[spot.node] for spot in found.spots])
            feasible = attempt.filter(mask)
            if choice := attempt.choice(feasible & used) or attempt.choice(feasible):
                candidate: Candidate | None = Candidate(
                    table.view(choice.column).node.name, [], choice.allocation
                )
            else:
                candidate = find_candidate(attempt, mask, replace(rules, taken=tuple(found.victims)), most)
            if candidate is None:
                return None
            _take(table, pod, candidate)
            found.spots.append(Spot(pod, candidate.node, candidate.allocation))
            found.victims.extend(candidate.victims)
    return found


def _take(table: Table, pod: Pod, candidate: Candidate) -> None:
    gone = {victim.uid for victim in candidate.victims}
    for node in {candidate.node, *(victim.node for victim in candidate.victims)} & table.columns.keys():
        view = table.view(table.columns[node])
        view = view.minus(gone | view.leaving)
        table.put(
            view.plus(replace(pod, stays=True), candidate.allocation) if node == candidate.node else view
        )
