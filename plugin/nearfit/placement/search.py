"""The search for GPUs for all of a pod's containers at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nearfit.model.machine import Gpu, Pool
from nearfit.model.request import Ask, Demand, GpuPolicy, NumaPolicy
from nearfit.model.state import Books, ContainerGrant, Load, PodGrant, peak, phase_loads
from nearfit.model.units import WHOLE_PERCENT, GpuUuid
from nearfit.placement.host_memory import book_memory, least_share, remoteness
from nearfit.placement.links import best_set, set_score

# Packing is NP-hard and the ledger's lock is held meanwhile. A pod that needs more tries waits.
MOST_TRIES = 500

_Taste = tuple[float, float]


def usable_gpus(books: Books, demand: Demand) -> list[Gpu]:
    return [
        gpu
        for gpu in books.machine.gpus
        if gpu.pool is Pool.SLICES and not gpu.unavailable and demand.wishes.allows(gpu.uuid)
    ]


def has_room(books: Books, gpu: Gpu, ask: Ask) -> bool:
    return books.load(gpu.uuid).plus(Load.of_slice(ask.gpu_memory, ask.percent)).within(gpu.allocatable)


class Finding(NamedTuple):
    grant: PodGrant | None
    gave_up: bool = False
    """The tries ran out, so a way may exist after all."""


def find_grant(books: Books, demand: Demand) -> Finding:
    gpus = [gpu for gpu in usable_gpus(books, demand) if any(has_room(books, gpu, a) for a in demand.slices)]
    found = _best(books, demand, [gpu for gpu in gpus if _can_be_local(books, demand, gpu)], strict=True)
    if found.grant is None and demand.wishes.numa_policy is NumaPolicy.PREFERRED:
        return _best(books, demand, gpus, strict=False)
    return found


def _can_be_local(books: Books, demand: Demand, gpu: Gpu) -> bool:
    home = books.machine.home[gpu.uuid]
    if home is None:
        return True
    if demand.fixed_nodes:
        return home in demand.fixed_nodes
    return books.numa_free[home] >= least_share(demand.host_memory, 1, demand.most_gpus)


def _best(books: Books, demand: Demand, gpus: list[Gpu], *, strict: bool) -> Finding:
    """Tries each NUMA node's GPUs alone, then all of them, and keeps the best outcome."""
    by_home: dict[int | None, list[Gpu]] = {}
    for gpu in gpus:
        by_home.setdefault(books.machine.home[gpu.uuid], []).append(gpu)
    scopes = [*by_home.values()] or [gpus]
    if len(by_home) > 1 and sum(ask.gpus for ask in demand.slices) > 1:
        scopes.append(gpus)
    searches = [_Search(books, demand, scope, strict) for scope in scopes]
    if found := [outcome for search in searches if (outcome := search.run())]:
        return Finding(min(found, key=lambda outcome: outcome.cost).grant)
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
    grant: PodGrant
    cost: tuple[float, ...]


@dataclass
class _Search:
    """Depth first over the containers, each one's best choice first."""

    books: Books
    demand: Demand
    gpus: Sequence[Gpu]
    strict: bool
    tries: int = 0
    own: dict[GpuUuid, dict[str, Load]] = field(default_factory=dict)

    def run(self) -> _Outcome | None:
        return self._extend([], (0, 0)) if self._memory_could_fit() else None

    def _memory_could_fit(self) -> bool:
        """Even the GPUs with the most memory near them may fall short, and then no search is needed."""
        books, demand = self.books, self.demand
        richest = self._one_per_node([gpu.uuid for gpu in self.gpus])[
            : sum(ask.gpus for ask in demand.slices)
        ]
        homes = {books.machine.home.get(uuid) for uuid in (*richest, *demand.whole_gpus)}
        near_only = self.strict and homes and None not in homes and not demand.fixed_nodes
        free = (size for node, size in books.numa_free.items() if node in homes or not near_only)
        return sum(free) >= demand.host_memory

    def _one_per_node(self, uuids: Sequence[GpuUuid]) -> list[GpuUuid]:
        """The first of these GPUs on each NUMA node that the pod does not have yet, freest node first."""
        home, free = self.books.machine.home, self.books.numa_free
        have = {home.get(uuid) for uuid in (*self.own, *self.demand.whole_gpus)}
        first = {home[uuid]: uuid for uuid in reversed(uuids) if home[uuid] not in have}
        order = sorted(first, key=lambda node: (0, 0, 0) if node is None else (1, -free[node], node))
        return [first[node] for node in order] or list(uuids[:1])

    def _extend(self, placed: list[ContainerGrant], taste: _Taste) -> _Outcome | None:
        if len(placed) == len(self.demand.slices):
            return self._finish(placed, taste)
        ask = self.demand.slices[len(placed)]
        ranks = {gpu.uuid: rank for gpu in self.gpus if (rank := self._rank(gpu, ask))}
        for chosen in self._choices(ask, sorted(ranks, key=ranks.__getitem__)):
            self.tries += 1
            if self.tries > MOST_TRIES:
                break
            before = self.own
            added = {ask.container: Load.of_slice(ask.gpu_memory, ask.percent)}
            self.own = before | {uuid: before.get(uuid, {}) | added for uuid in chosen}
            in_order = tuple(sorted(chosen, key=lambda uuid: self.books.machine.gpu[uuid].index))
            outcome = self._extend(
                [*placed, ContainerGrant(ask.container, in_order, ask.gpu_memory, ask.percent)],
                (
                    taste[0] + sum(ranks[uuid][-2] for uuid in chosen),
                    taste[1] + sum(ranks[uuid][-1] for uuid in chosen),
                ),
            )
            self.own = before
            if outcome:
                return outcome
        return None

    def _rank(self, gpu: Gpu, ask: Ask) -> tuple[float, ...] | None:
        """Lower is better, and the last two are the policy's taste. None if the slice does not fit."""
        if (plan := self.demand.wishes.plan) and gpu.uuid not in plan.gpus.get(ask.container, ()):
            return None
        others, mine = self.books.load(gpu.uuid), self.own.get(gpu.uuid, {})
        with_ask = mine | {ask.container: Load.of_slice(ask.gpu_memory, ask.percent)}
        loads = list(phase_loads(with_ask, self.demand.phases))
        if not all(others.plus(load).within(gpu.allocatable) for load in loads):
            return None
        before = others.plus(peak(phase_loads(mine, self.demand.phases))) if mine else others
        after = others.plus(peak(loads))
        home = self.books.machine.home
        new_node = bool(self.own) and all(home[uuid] != home[gpu.uuid] for uuid in self.own)
        taste: _Taste = (gpu.allocatable - after.memory, WHOLE_PERCENT - after.percent)
        if self.demand.wishes.gpu_policy is GpuPolicy.SPREAD:
            taste = (max(before.memory / gpu.allocatable, before.percent / WHOLE_PERCENT), -taste[0])
        # The rise in the booking comes first, so that an init container reuses its pod's room.
        return (after.memory - before.memory, new_node, self._is_far(gpu.uuid), *taste)

    def _is_far(self, uuid: GpuUuid) -> bool:
        home, demand = self.books.machine.home, self.demand
        near = demand.fixed_nodes or demand.cpu_nodes or {home.get(held) for held in demand.whole_gpus}
        return home[uuid] not in near if near else home[uuid] is None and demand.host_memory > 0

    def _choices(self, ask: Ask, ranked: list[GpuUuid]) -> Iterator[tuple[GpuUuid, ...]]:
        if len(ranked) < ask.gpus:
            return
        if ask.gpus > 1:
            links = self.books.machine.links
            yield best_set(links, ranked, ask.gpus)
            # The best-linked GPUs may lack host memory: reach for one more NUMA node at a time.
            richest = self._one_per_node(ranked)[: ask.gpus] if self.demand.host_memory else []
            for count in range(1, len(richest) + 1):
                yield best_set(links, ranked, ask.gpus, richest[:count])
        yield from _draws(self._alike(ranked), ask.gpus)

    def _alike(self, ranked: list[GpuUuid]) -> list[list[GpuUuid]]:
        """If a slice leads nowhere on one GPU, it leads nowhere on another in the same state."""
        machine = self.books.machine
        groups: dict[object, list[GpuUuid]] = {}
        for uuid in ranked:
            load, mine = self.books.load(uuid), self.own.get(uuid, {})
            state = (
                machine.gpu[uuid].allocatable - load.memory,
                load.percent,
                load.tenants > 0,
                machine.home[uuid],
                tuple(phase_loads(mine, self.demand.phases)),
            )
            groups.setdefault(state, []).append(uuid)
        return list(groups.values())

    def _finish(self, placed: list[ContainerGrant], taste: _Taste) -> _Outcome | None:
        pin = book_memory(self.books, self.demand, self.own, strict=self.strict)
        if pin is None:
            return None
        machine = self.books.machine
        grant = PodGrant(self.demand.pod, tuple(placed), pin, self.demand.phases)
        cost = (
            remoteness(self.books, self.own, pin),
            -sum(set_score(machine.links, held.gpus) for held in placed),
            sum(load.memory for load in grant.loads.values()),
            len({machine.home[uuid] for uuid in self.own}),
            sum(map(self._is_far, self.own)),
            *taste,
        )
        return _Outcome(grant, cost)
