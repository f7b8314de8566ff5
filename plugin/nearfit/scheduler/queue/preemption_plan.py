"""Finds the victims that let a whole workload fit. If one of its pods would not fit, there are none."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from nearfit.scheduler.cache.cluster import Cache
from nearfit.scheduler.framework.cycle import Profile, SchedulingCycle
from nearfit.scheduler.framework.node_table import NodeTable
from nearfit.scheduler.framework.pods import Pod
from nearfit.scheduler.framework.preemption import MOST_CANDIDATES, Candidate, find_candidate
from nearfit.scheduler.framework.victims import PreemptionRules
from nearfit.scheduler.queue.assignment import Assignment, RejectedNodes, allowed, size


class PreemptionPlan(NamedTuple):
    assignments: list[Assignment]
    victims: list[Pod]


def plan_preemption(
    profile: Profile, cache: Cache, pods: Sequence[Pod], rejected_nodes: RejectedNodes, rules: PreemptionRules
) -> PreemptionPlan | None:
    """A workload has its pods' lowest priority, and may preempt only if all its pods may."""
    priority = 2**31 if rules.only_waits else min(pod.priority for pod in pods)
    may_preempt = rules.only_waits or all(pod.may_preempt for pod in pods)
    if not may_preempt or cache.table.lowest_priority_of_all.min() >= priority:
        return None
    found, most = PreemptionPlan([], []), max(1, MOST_CANDIDATES // len(pods))
    with cache.snapshot_for(*pods) as table:
        for pod in sorted(pods, key=size, reverse=True):
            cycle = SchedulingCycle(
                profile, replace(pod, priority=priority, may_preempt=True), table, cache.histogram
            )
            mask = allowed(table, pod, rejected_nodes)
            used = table.mask([table.columns[assignment.node] for assignment in found.assignments])
            feasible = cycle.filter(mask)
            if choice := cycle.choice(feasible & used) or cycle.choice(feasible):
                candidate: Candidate | None = Candidate(
                    table.info(choice.column).node.name, [], choice.allocation
                )
            else:
                candidate = find_candidate(cycle, mask, replace(rules, taken=tuple(found.victims)), most)
            if candidate is None:
                return None
            _take(table, pod, candidate)
            found.assignments.append(Assignment(pod, candidate.node, candidate.allocation))
            found.victims.extend(candidate.victims)
    return found


def _take(table: NodeTable, pod: Pod, candidate: Candidate) -> None:
    gone = {victim.uid for victim in candidate.victims}
    for node in {candidate.node, *(victim.node for victim in candidate.victims)} & table.columns.keys():
        info = table.info(table.columns[node])
        info = info.minus(gone | info.terminating_pods)
        table.put(
            info.plus(replace(pod, is_unevictable=True), candidate.allocation)
            if node == candidate.node
            else info
        )
