"""The search for GPUs for all of a pod's containers at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import add
from typing import NamedTuple

from nearfit.model.allocation import Allocation, DeviceShare, Load, group_loads, peak
from nearfit.model.machine import Gpu, Pool
from nearfit.model.request import ContainerRequest, GpuPolicy, NumaPolicy, PodRequest
from nearfit.model.state import NodeState
from nearfit.model.units import WHOLE_PERCENT, GpuUuid
from nearfit.placement.host_memory import allocate_memory, least_share, remoteness
from nearfit.placement.linked_sets import links_broken, sparing_set
from nearfit.placement.links import best_set, nvlinks, set_score

# Packing is NP-hard, and it holds up the manager's thread. A pod that needs more tries waits.
MOST_TRIES = 500

_Score = tuple[float, ...]
_NO_SCORE = (0, 0, 0, 0, 0)
"""In order: idle GPUs taken, NVLinks broken, the policy's two numbers, and all links broken."""


def usable_gpus(state: NodeState, request: PodRequest) -> list[Gpu]:
    return [
        gpu
        for gpu in state.machine.gpus
        if gpu.can_be_sliced and not gpu.unavailable and request.options.allows(gpu.uuid)
    ]


def has_room(state: NodeState, gpu: Gpu, wanted: ContainerRequest) -> bool:
    added = Load.of_slice(wanted.memory_on(gpu), wanted.percent)
    return state.load(gpu.uuid).plus(added).within(gpu.allocatable)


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
    idle = [gpu for gpu in state.idle_gpus() if state.machine.gpu[gpu].pool is Pool.AUTO]
    searches = [_Search(state, request, scope, strict, idle) for scope in scopes]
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
    idle: Sequence[GpuUuid]
    """The GPUs that a slice would take away from jobs that need them whole."""
    tries: int = 0
    own: dict[GpuUuid, dict[str, Load]] = field(default_factory=dict)

    def run(self) -> _Outcome | None:
        return self._extend([], _NO_SCORE) if self._memory_could_fit() else None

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
            # A container has one amount for all its GPUs, so the smallest of them sets it.
            memory = min(wanted.memory_on(self.state.machine.gpu[uuid]) for uuid in chosen)
            added = {wanted.container: Load.of_slice(memory, wanted.percent)}
            self.own = before | {uuid: before.get(uuid, {}) | added for uuid in chosen}
            in_order = tuple(sorted(chosen, key=lambda uuid: self.state.machine.gpu[uuid].index))
            total = score
            for uuid in chosen:
                total = tuple(map(add, total, ranks[uuid][-len(score) :]))
            outcome = self._extend(
                [*placed, DeviceShare(wanted.container, in_order, memory, wanted.percent)], total
            )
            self.own = before
            if outcome:
                return outcome
        return None

    def _rank(self, gpu: Gpu, wanted: ContainerRequest) -> tuple[float, ...] | None:
        """Lower is better. The last numbers are its score. None if the slice does not fit."""
        if (plan := self.request.options.plan) and gpu.uuid not in plan.gpus.get(wanted.container, ()):
            return None
        others, mine = self.state.load(gpu.uuid), self.own.get(gpu.uuid, {})
        memory = wanted.memory_on(gpu)
        with_ask = mine | {wanted.container: Load.of_slice(memory, wanted.percent)}
        loads = list(group_loads(with_ask, self.request.concurrency_groups))
        if not all(others.plus(load).within(gpu.allocatable) for load in loads):
            return None
        before = others.plus(peak(group_loads(mine, self.request.concurrency_groups))) if mine else others
        after = others.plus(peak(loads))
        local_node = self.state.machine.local_node
        new_node = bool(self.own) and all(local_node[uuid] != local_node[gpu.uuid] for uuid in self.own)
        is_idle, left = not mine and gpu.uuid in self.idle, gpu.allocatable - after.memory
        nvlinks_lost, links_lost = (
            links_broken(self.state.machine.links, gpu.uuid, self.idle) if is_idle else (0, 0)
        )
        score: _Score = (is_idle, nvlinks_lost, left, WHOLE_PERCENT - after.percent, links_lost)
        if self.request.options.gpu_policy is GpuPolicy.SPREAD:
            fullness = max(before.memory / gpu.allocatable, before.percent / WHOLE_PERCENT)
            score = (0, 0, fullness, -left, links_lost)
        # Reused memory counts first, so that an init container takes its pod's room.
        return (after.memory - before.memory - memory, new_node, self._is_far(gpu.uuid), *score)

    @property
    def _spares_idle_gpus(self) -> bool:
        return bool(self.idle) and self.request.options.gpu_policy is GpuPolicy.PACK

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
            if self._spares_idle_gpus:
                idle = [uuid for uuid in ranked if uuid in self.idle and uuid not in self.own]
                yield sparing_set(links, [uuid for uuid in ranked if uuid not in idle], idle, wanted.gpus)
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
                0
                if all(wanted.gpu_memory for wanted in self.request.slices)
                else machine.gpu[uuid].allocatable,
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
        # Among sets with as many NVLinks, sparing idle GPUs is worth more than a shorter PCIe path.
        joined = sum(nvlinks(machine.links, held.gpus) for held in placed) if self._spares_idle_gpus else 0
        cost = (
            remoteness(self.state, self.own, pin),
            -joined,
            *(score[:2] if any(len(held.gpus) > 1 for held in placed) else ()),
            -sum(set_score(machine.links, held.gpus) for held in placed),
            sum(load.memory for load in allocation.loads.values())
            - sum(held.memory * len(held.gpus) for held in placed),
            len({machine.local_node[uuid] for uuid in self.own}),
            sum(map(self._is_far, self.own)),
            *score,
        )
        return _Outcome(allocation, cost)
