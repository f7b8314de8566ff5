"""The search for GPUs for all of a pod's containers at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nearfit.model.allocation import Allocation, DeviceShare, Load, group_loads, peak
from nearfit.model.machine import Gpu, Pool
from nearfit.model.request import ContainerRequest, GpuPolicy, NumaPolicy, PodRequest
from nearfit.model.state import NodeState
from nearfit.model.units import WHOLE_PERCENT, GpuUuid
from nearfit.placement.host_memory import allocate_memory, least_share, remoteness
from nearfit.placement.links import best_set, set_score

# Packing is NP-hard, and it holds up the manager's thread. A pod that needs more tries waits.
MOST_TRIES = 500

_Score = tuple[float, float]


def usable_gpus(state: NodeState, request: PodRequest) -> list[Gpu]:
    return [
        gpu
        for gpu in state.machine.gpus
        if gpu.pool is Pool.SLICES and not gpu.unavailable and request.options.allows(gpu.uuid)
    ]


def has_room(state: NodeState, gpu: Gpu, wanted: ContainerRequest) -> bool:
    return state.load(gpu.uuid).plus(Load.of_slice(wanted.gpu_memory, wanted.percent)).within(gpu.allocatable)


class Finding(NamedTuple):
    allocation: Allocation | None
    gave_up: bool = False
    """The tries ran out, so a way may exist after all."""


def find_allocation(state: NodeState, request: PodRequest) -> Finding:
    gpus = [
        gpu for gpu in usable_gpus(state, request) if any(has_room(state, gpu, a) for a in request.slices)
    ]
    found = _best(state, request, [gpu for gpu in gpus if _can_be_local(state, request, gpu)], strict=True)
    if found.allocation is None and request.options.numa_policy is NumaPolicy.PREFERRED:
        return _best(state, request, gpus, strict=False)
    return found


def _can_be_local(state: NodeState, request: PodRequest, gpu: Gpu) -> bool:
    local_node = state.machine.local_node[gpu.uuid]
    if local_node is None:
        return True
    if request.fixed_nodes:
        return local_node in request.fixed_nodes
    return state.numa_free[local_node] >= least_share(request.host_memory, 1, request.most_gpus)


def _best(state: NodeState, request: PodRequest, gpus: list[Gpu], *, strict: bool) -> Finding:
    """Tries each NUMA node's GPUs alone, then all of them, and keeps the best outcome."""
    by_node: dict[int | None, list[Gpu]] = {}
    for gpu in gpus:
        by_node.setdefault(state.machine.local_node[gpu.uuid], []).append(gpu)
    scopes = [*by_node.values()] or [gpus]
    if len(by_node) > 1 and sum(wanted.gpus for wanted in request.slices) > 1:
        scopes.append(gpus)
    searches = [_Search(state, request, scope, strict) for scope in scopes]
    if found := [outcome for search in searches if (outcome := search.run())]:
        return Finding(min(found, key=lambda outcome: outcome.cost).allocation)
    return Finding(None, searches[-1].tries > MOST_TRIES)


def _draws(groups: Sequence[list[GpuUuid]], count: int) -> Iterator[tuple[GpuUuid, ...]]:
    """Each way to take so many GPUs, when those in a group are alike. Earlier groups go first."""
    if count == 0:
        yield ()
    elif sum(map(len, groups)) >= count:
        for taken in range(min(count, len(groups[0])), -1, -1):
            for rest in _draws(groups[1:], count - taken):
                yield (*groups[0][:taken], *rest)


@dataclass(frozen=True, slots=True)
class _Outcome:
    allocation: Allocation
    cost: tuple[float, ...]


@dataclass
class _Search:
    """Depth first over the containers, each one's best choice first."""

    state: NodeState
    request: PodRequest
    gpus: Sequence[Gpu]
    strict: bool
    tries: int = 0
    own: dict[GpuUuid, dict[str, Load]] = field(default_factory=dict)

    def run(self) -> _Outcome | None:
        return self._extend([], (0, 0)) if self._memory_could_fit() else None

    def _memory_could_fit(self) -> bool:
        """Even the GPUs with the most memory near them may fall short, and then no search is needed."""
        state, request = self.state, self.request
        richest = self._one_per_node([gpu.uuid for gpu in self.gpus])[
            : sum(wanted.gpus for wanted in request.slices)
        ]
        local_nodes = {state.machine.local_node.get(uuid) for uuid in (*richest, *request.whole_gpus)}
        near_only = self.strict and local_nodes and None not in local_nodes and not request.fixed_nodes
        free = (size for node, size in state.numa_free.items() if node in local_nodes or not near_only)
        return sum(free) >= request.host_memory

    def _one_per_node(self, uuids: Sequence[GpuUuid]) -> list[GpuUuid]:
        """The first of these GPUs on each NUMA node that the pod does not have yet, freest node first."""
        local_node, free = self.state.machine.local_node, self.state.numa_free
        have = {local_node.get(uuid) for uuid in (*self.own, *self.request.whole_gpus)}
        first = {local_node[uuid]: uuid for uuid in reversed(uuids) if local_node[uuid] not in have}
        order = sorted(first, key=lambda node: (0, 0, 0) if node is None else (1, -free[node], node))
        return [first[node] for node in order] or list(uuids[:1])

    def _extend(self, placed: list[DeviceShare], score: _Score) -> _Outcome | None:
        if len(placed) == len(self.request.slices):
            return self._finish(placed, score)
        wanted = self.request.slices[len(placed)]
        ranks = {gpu.uuid: rank for gpu in self.gpus if (rank := self._rank(gpu, wanted))}
        for chosen in self._choices(wanted, sorted(ranks, key=ranks.__getitem__)):
            self.tries += 1
            if self.tries > MOST_TRIES:
                break
            before = self.own
            added = {wanted.container: Load.of_slice(wanted.gpu_memory, wanted.percent)}
            self.own = before | {uuid: before.get(uuid, {}) | added for uuid in chosen}
            in_order = tuple(sorted(chosen, key=lambda uuid: self.state.machine.gpu[uuid].index))
            outcome = self._extend(
                [*placed, DeviceShare(wanted.container, in_order, wanted.gpu_memory, wanted.percent)],
                (
                    score[0] + sum(ranks[uuid][-2] for uuid in chosen),
                    score[1] + sum(ranks[uuid][-1] for uuid in chosen),
                ),
            )
            self.own = before
            if outcome:
                return outcome
        return None

    def _rank(self, gpu: Gpu, wanted: ContainerRequest) -> tuple[float, ...] | None:
        """Lower is better. The last two numbers are the policy's score. None if the slice does not fit."""
        if (plan := self.request.options.plan) and gpu.uuid not in plan.gpus.get(wanted.container, ()):
            return None
        others, mine = self.state.load(gpu.uuid), self.own.get(gpu.uuid, {})
        with_ask = mine | {wanted.container: Load.of_slice(wanted.gpu_memory, wanted.percent)}
        loads = list(group_loads(with_ask, self.request.concurrency_groups))
        if not all(others.plus(load).within(gpu.allocatable) for load in loads):
            return None
        before = others.plus(peak(group_loads(mine, self.request.concurrency_groups))) if mine else others
        after = others.plus(peak(loads))
        local_node = self.state.machine.local_node
        new_node = bool(self.own) and all(local_node[uuid] != local_node[gpu.uuid] for uuid in self.own)
        score: _Score = (gpu.allocatable - after.memory, WHOLE_PERCENT - after.percent)
        if self.request.options.gpu_policy is GpuPolicy.SPREAD:
            score = (max(before.memory / gpu.allocatable, before.percent / WHOLE_PERCENT), -score[0])
        # The growth of the allocation counts first, so that an init container reuses its pod's room.
        return (after.memory - before.memory, new_node, self._is_far(gpu.uuid), *score)

    def _is_far(self, uuid: GpuUuid) -> bool:
        local_node, request = self.state.machine.local_node, self.request
        near = (
            request.fixed_nodes or request.cpu_nodes or {local_node.get(held) for held in request.whole_gpus}
        )
        return local_node[uuid] not in near if near else local_node[uuid] is None and request.host_memory > 0

    def _choices(self, wanted: ContainerRequest, ranked: list[GpuUuid]) -> Iterator[tuple[GpuUuid, ...]]:
        if len(ranked) < wanted.gpus:
            return
        if wanted.gpus > 1:
            links = self.state.machine.links
            yield best_set(links, ranked, wanted.gpus)
            # The best-linked GPUs may lack host memory: reach for one more NUMA node at a time.
            richest = self._one_per_node(ranked)[: wanted.gpus] if self.request.host_memory else []
            for count in range(1, len(richest) + 1):
                yield best_set(links, ranked, wanted.gpus, richest[:count])
        yield from _draws(self._alike(ranked), wanted.gpus)

    def _alike(self, ranked: list[GpuUuid]) -> list[list[GpuUuid]]:
        """If a slice leads nowhere on one GPU, it leads nowhere on another in the same state."""
        machine = self.state.machine
        groups: dict[object, list[GpuUuid]] = {}
        for uuid in ranked:
            load, mine = self.state.load(uuid), self.own.get(uuid, {})
            state = (
                machine.gpu[uuid].allocatable - load.memory,
                load.percent,
                load.tenants > 0,
                machine.local_node[uuid],
                tuple(group_loads(mine, self.request.concurrency_groups)),
            )
            groups.setdefault(state, []).append(uuid)
        return list(groups.values())

    def _finish(self, placed: list[DeviceShare], score: _Score) -> _Outcome | None:
        pin = allocate_memory(self.state, self.request, self.own, strict=self.strict)
        if pin is None:
            return None
        machine = self.state.machine
        allocation = Allocation(
            self.request.pod, tuple(placed), pin, self.request.concurrency_groups, source=self.request.source
        )
        cost = (
            remoteness(self.state, self.own, pin),
            -sum(set_score(machine.links, held.gpus) for held in placed),
            sum(load.memory for load in allocation.loads.values()),
            len({machine.local_node[uuid] for uuid in self.own}),
            sum(map(self._is_far, self.own)),
            *score,
        )
        return _Outcome(allocation, cost)
