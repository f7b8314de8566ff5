"""The sets of NUMA nodes that hold a request, without walking all the sets that do not."""

from collections.abc import Iterator, Mapping, Sequence
from heapq import merge
from itertools import accumulate, islice

from nearfit.model.machine import Machine
from nearfit.model.units import NumaId

Subset = tuple[NumaId, ...]

MOST_HINTS = 256
"""Enough for every set of 8 nodes."""


def covering(nodes: Sequence[NumaId], free: Mapping[NumaId, int], size: int, need: int) -> Iterator[Subset]:
    """The subsets of this size that hold `need`, in lexicographic order. It enters no fruitless branch."""
    sizes = [free[node] for node in nodes]
    most = [[0, *accumulate(sorted(sizes[start:], reverse=True))] for start in range(len(nodes) + 1)]
    stack: list[tuple[Subset, int, int]] = [((), 0, need)]
    while stack:
        chosen, start, lacking = stack.pop()
        left = size - len(chosen) - 1
        places = range(start, len(nodes) - left)
        if left == 0:
            yield from [(*chosen, nodes[i]) for i in places if sizes[i] >= lacking]
            continue
        stack += [
            ((*chosen, nodes[i]), i + 1, lacking - sizes[i])
            for i in reversed(places)
            if sizes[i] + most[i + 1][left] >= lacking
        ]


def subsets(
    machine: Machine, free: Mapping[NumaId, int], need: int, sizes: range, per_socket: int
) -> list[Subset]:
    """Sorted by size, then lexicographically. A subset that one socket could hold stays within a socket."""
    sockets: dict[int, list[NumaId]] = {}
    for node in sorted(free):
        sockets.setdefault(machine.node[node].socket, []).append(node)
    found: list[Subset] = []
    for size in sizes:
        groups = list(sockets.values()) if size <= per_socket else [sorted(free)]
        room = MOST_HINTS - len(found)
        some = list(islice(merge(*(covering(nodes, free, size, need) for nodes in groups)), room + 1))
        if len(some) > room:
            return found + _best(machine, free, need, size, groups, some)[:room] if room else found
        found += some
    return found


def _best(
    machine: Machine,
    free: Mapping[NumaId, int],
    need: int,
    size: int,
    groups: list[list[NumaId]],
    first: list[Subset],
) -> list[Subset]:
    """Adds a subset around each node, because the first subsets in order leave out high-numbered nodes."""
    close: list[Subset] = []
    for group in groups:
        useful = [node for node in group if free[node]]
        richest = sorted(useful, key=lambda node: -free[node])
        for at, leader in enumerate(useful):
            distance = machine.node[leader].distance
            nearest = sorted(useful[at:] + useful[:at], key=distance)[:size]
            if sum(free[node] for node in nearest) < need:
                nearest = [leader, *(node for node in richest if node != leader)][:size]
            if len(nearest) == size and sum(free[node] for node in nearest) >= need:
                close.append(tuple(sorted(nearest)))
    return sorted(list(dict.fromkeys([*close, *first]))[: len(first) - 1])
