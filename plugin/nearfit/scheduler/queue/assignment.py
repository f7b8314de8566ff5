"""Assigns every pod of a workload to a node, using as few nodes as possible, or assigns none."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from nearfit.model import names
from nearfit.model.allocation import Allocation
from nearfit.model.plan import Plan
from nearfit.model.units import PodUid
from nearfit.scheduler.cache.cluster import Cache
from nearfit.scheduler.framework.cycle import Profile, SchedulingCycle
from nearfit.scheduler.framework.node_info import NodeInfo
from nearfit.scheduler.framework.node_table import Mask, NodeTable, Numbers
from nearfit.scheduler.framework.plugins.resources import lacking_resource
from nearfit.scheduler.framework.pods import Pod
from nearfit.scheduler.framework.reasons import closest_reason
from nearfit.scheduler.framework.search_budget import OutOfTime
from nearfit.scheduler.framework.status import Status

# The table overrates a node whose NUMA memory is split badly. Up to so many such nodes are skipped.
_MOST_SKIPPED_NODES = 16

RejectedNodes = Mapping[Hashable, Collection[str]]
Proposal = Mapping[PodUid, tuple[str, Plan | None]]
"""Each pod's node and plan, by the pod's UID."""


class Assignment(NamedTuple):
    pod: Pod
    node: str
    allocation: Allocation | None


class NoFit(NamedTuple):
    reason: str
    message: str


def size(pod: Pod) -> tuple[int, ...]:
    amounts = map(pod.total, (names.WHOLE_GPU, names.GPU_MEMORY, names.GPU_PERCENT, names.NUMA_MEMORY))
    return *amounts, pod.cpu, pod.memory


def allowed(table: NodeTable, pod: Pod, rejected_nodes: RejectedNodes) -> Mask:
    avoided = rejected_nodes.get(pod.shape, ()) if rejected_nodes else ()
    return table.alive & ~table.named(avoided)


def plan(
    profile: Profile,
    cache: Cache,
    pods: Sequence[Pod],
    rejected_nodes: RejectedNodes,
    among: Mask | None = None,
) -> list[Assignment] | NoFit:
    try:
        return _plan(profile, cache, pods, rejected_nodes, among)
    except OutOfTime as error:
        return NoFit("Searching", str(error))


def _plan(
    profile: Profile, cache: Cache, pods: Sequence[Pod], rejected_nodes: RejectedNodes, among: Mask | None
) -> list[Assignment] | NoFit:
    alike: dict[Hashable, list[Pod]] = {}
    for pod in sorted(pods, key=size, reverse=True):
        alike.setdefault(pod.shape, []).append(pod)
    with cache.snapshot_for(*pods) as table:
        kinds = []
        for some in alike.values():
            cycle, mask = (
                SchedulingCycle(profile, some[0], table, cache.histogram),
                allowed(table, some[0], rejected_nodes),
            )
            if cycle.status.failed:
                return NoFit("BadRequest", f"{some[0].name}: {cycle.status.message}")
            kinds.append(
                _Kind(some, cycle, mask := mask if among is None else mask & among, cycle.filter(mask))
            )
        if len(pods) == 1 and (choice := next(kinds[0].cycle.choices(kinds[0].feasible), None)):
            return [Assignment(pods[0], table.info(choice.column).node.name, choice.allocation)]
        # The largest pods go first. If that fails, the pods with the fewest feasible nodes go first.
        orders = [kinds, sorted(kinds, key=lambda kind: int(kind.feasible.sum()))]
        for order in orders[: 1 + any(a is not b for a, b in zip(*orders, strict=True))]:
            packing = _Packing(table)
            if (stuck := packing.take_all(order)) is None:
                return packing.assignments
        assert stuck
        return packing.why_not(stuck, len(pods))


def check(
    profile: Profile, cache: Cache, pods: Sequence[Pod], proposal: Proposal, rejected_nodes: RejectedNodes
) -> list[Assignment] | None:
    """Checks a proposal against the cache. A pod may move to another GPU of its proposed node."""
    infos, assignments = dict[str, NodeInfo](), []
    with cache.snapshot_for(*pods) as table:
        for pod in sorted(pods, key=size, reverse=True):
            node, wish = proposal.get(pod.uid, ("", None))
            cycle = SchedulingCycle(profile, pod, table, cache.histogram)
            if node not in table.columns or node in rejected_nodes.get(pod.shape, ()) or cycle.status.failed:
                return None
            info, request = infos.get(node) or table.info(table.columns[node]), cycle.context.request
            allocation = cycle.what_if(
                info, (), request and replace(request, options=replace(request.options, plan=wish))
            )
            if isinstance(allocation, Status):
                return None
            infos[node] = info.plus(pod, allocation)
            assignments.append(Assignment(pod, node, allocation))
    return assignments


class _Kind(NamedTuple):
    pods: list[Pod]
    cycle: SchedulingCycle
    allowed: Mask
    feasible: Mask


@dataclass
class _Packing:
    """Packs pods without changing the table, so that each kind of pod is filtered and scored only once."""

    table: NodeTable
    infos: dict[int, NodeInfo] = field(default_factory=dict)
    assignments: list[Assignment] = field(default_factory=list)

    def take_all(self, kinds: Sequence[_Kind]) -> _Kind | None:
        """Returns the kind of pod that did not fit, if any."""
        for at, kind in enumerate(kinds):
            if not self._take(kind, [pod for later in kinds[at + 1 :] for pod in later.pods]):
                return kind
        return None

    def _take(self, kind: _Kind, later: list[Pod]) -> bool:
        cycle, left, skips_left = kind.cycle.copy(), list(kind.pods), _MOST_SKIPPED_NODES
        feasible = cycle.assume(
            [(pod, self.infos[self.table.columns[node]]) for pod, node, _ in self.assignments], kind.feasible
        )
        capacity, scores = cycle.capacity(feasible), np.zeros(len(self.table))
        columns, found = cycle.score(feasible)
        scores[columns] = found
        used = [column for column in self.infos if feasible[column]]
        while left:
            wanted = np.minimum(capacity, len(left))
            if is_used := bool(used):
                column = used.pop()
            else:
                bonus = 200 * self._takes_also(kind.pods[0], wanted, later) if later else 0
                if not wanted[column := int((1000 * wanted + bonus + scores).argmax())]:
                    return False
            info, assignments = self._fill(cycle, column, left[: int(wanted[column])])
            if not is_used and 0 < len(assignments) < wanted[column] and (skips_left := skips_left - 1) >= 0:
                capacity[column] = len(assignments)
                continue
            capacity[column] = 0
            if assignments:
                self.infos[column], left = info, left[len(assignments) :]
                self.assignments += assignments
                capacity *= (
                    feasible := cycle.assume([(assignment.pod, info) for assignment in assignments], feasible)
                )
        return True

    def _takes_also(self, pod: Pod, count: Numbers, later: list[Pod]) -> Mask:
        """Whether a node's totals would still hold the rest of the gang."""
        table, enough = self.table, self.table.alive
        frees = (
            table.whole,
            table.free.sum(axis=0),
            table.percent.sum(axis=0),
            table.host_all,
            table.cpu,
            table.memory,
        )
        for free, each, rest in zip(frees, size(pod), zip(*map(size, later), strict=True), strict=True):
            enough = enough & (free - count * each >= sum(rest))
        return enough

    def _fill(
        self, cycle: SchedulingCycle, column: int, pods: list[Pod]
    ) -> tuple[NodeInfo, list[Assignment]]:
        info, assignments, request = (
            self.infos.get(column) or self.table.info(column),
            [],
            cycle.context.request,
        )
        for pod in pods:
            if lacking_resource(pod, info):
                break
            allocation = cycle.place_on(info, request and replace(request, pod=pod.uid), pod=pod)
            if isinstance(allocation, Status):
                break
            info = info.plus(pod, allocation)
            assignments.append(Assignment(pod, info.node.name, allocation))
        return info, assignments

    def why_not(self, kind: _Kind, total: int) -> NoFit:
        """Explains the failure. The pods that were placed stay in the table's draft."""
        placed = {assignment.pod.uid for assignment in self.assignments}
        for info in self.infos.values():
            self.table.put(info)
        cycle = kind.cycle.for_pod(next(pod for pod in kind.pods if pod.uid not in placed))
        why, most = (
            closest_reason(cycle, kind.allowed),
            int(cycle.capacity(cycle.if_empty(), empty=True).sum()),
        )
        if total == 1:
            return NoFit("WaitingForRoom" if most else "CanNeverFit", why)
        pod, count = cycle.context.pod, len(kind.pods)
        if most < count:
            is_cpu = pod.cpu and 0 < (self.table.cpu_total // pod.cpu)[cycle.if_empty()].sum() < count
            resource = "CPU" if is_cpu else "capacity"
            limit = f"even if empty, the gang's allowed nodes have {resource} for only {most}"
            return NoFit(
                "CanNeverFit", f"minMember cannot be met: {limit} of its {count} pods like {pod.name}; {why}"
            )
        return NoFit(
            "WaitingForRoom",
            f"{len(placed)} of its {total} pods fit, and {cycle.context.pod.name} does not: {why}",
        )
