"""Choosing the GPUs that talk to each other best."""

from collections.abc import Collection, Sequence
from itertools import accumulate, combinations
from operator import add

from nearfit.model.machine import Links
from nearfit.model.units import GpuUuid

# The kubelet waits for this search with no deadline. Past the limit, the best set so far is the answer.
_MOST_STEPS = 20_000
NVLINK = 100
"""What one NVLink adds to a pair's score, which is more than any PCIe path does."""


def pair_score(pcie_level: int | None, nvlinks: int) -> int:
    """From 60 (one board) down to 10 (across sockets) by NVML's PCIe level, plus 100 for each NVLink."""
    return (0 if pcie_level is None else max(0, 60 - pcie_level)) + NVLINK * nvlinks


def set_score(links: Links, gpus: Collection[GpuUuid]) -> int:
    return sum(links.get(a, {}).get(b, 0) for a, b in combinations(gpus, 2))


def nvlinks(links: Links, gpus: Collection[GpuUuid]) -> int:
    """How many NVLinks join these GPUs."""
    return sum(links.get(a, {}).get(b, 0) // NVLINK for a, b in combinations(gpus, 2))


def best_set(
    links: Links, candidates: Sequence[GpuUuid], size: int, required: Sequence[GpuUuid] = ()
) -> tuple[GpuUuid, ...]:
    """The `size` GPUs, `required` among them, with the highest score. Earlier candidates win ties."""
    rest = [gpu for gpu in candidates if gpu not in required]
    wanted = size - len(required)
    if not 0 < wanted < len(rest):
        return (*required, *rest[: max(0, wanted)])
    rows = [links.get(gpu, {}) for gpu in rest]
    weights = [[row.get(other, 0) for other in rest] for row in rows]
    gains = [sum(row.get(other, 0) for other in required) for row in rows]
    return (*required, *(rest[i] for i in _search(weights, gains, wanted)))


def least_linked_first(links: Links, available: Sequence[GpuUuid]) -> list[GpuUuid]:
    """Taking the GPUs with the fewest free neighbours leaves linked groups whole for later pods."""
    return sorted(available, key=lambda gpu: sum(links.get(gpu, {}).get(other, 0) for other in available))


def _twins(weights: list[list[int]], gains: list[int]) -> list[list[int]]:
    """Groups of GPUs that can be swapped without changing any set's score."""
    groups: list[list[int]] = []
    for i, row in enumerate(weights):
        for group in groups:
            j = group[0]
            swapped = row.copy()
            swapped[i], swapped[j] = row[j], row[i]
            if gains[i] == gains[j] and swapped == weights[j]:
                group.append(i)
                break
        else:
            groups.append([i])
    return groups


def _greedy(weights: list[list[int]], gains: list[int], wanted: int) -> tuple[int, list[int]]:
    chosen: list[int] = []
    score = 0
    for _ in range(wanted):
        pick = max((i for i in range(len(gains)) if i not in chosen), key=gains.__getitem__)
        chosen.append(pick)
        score += gains[pick]
        gains = [gain + weight for gain, weight in zip(gains, weights[pick], strict=True)]
    return score, chosen


def _search(weights: list[list[int]], gains: list[int], wanted: int) -> list[int]:
    """Branch and bound. Among twins only the number taken matters, so leaving one out skips the rest."""
    groups = _twins(weights, gains)
    order = [i for group in groups for i in group]
    next_group = [end for group, end in zip(groups, accumulate(map(len, groups)), strict=True) for _ in group]
    best_score, best = _greedy(weights, gains, wanted)
    # From here on a GPU is known by its place in that order, and `gains` covers only the places left.
    weights = [[weights[i][j] for j in order] for i in order]
    strongest: dict[int, list[tuple[int, ...]]] = {}
    steps = 0

    def visit(at: int, chosen: list[int], score: int, gains: list[int]) -> None:
        nonlocal best_score, best, steps
        left = wanted - len(chosen)
        if left == 0:
            if score > best_score:
                best_score, best = score, chosen
            return
        while len(order) - at >= left and steps < _MOST_STEPS:
            steps += 1
            if at not in strongest:
                strongest[at] = _strongest(weights, at)
            # Doubled, because a link between two GPUs still to be chosen is counted from both ends.
            hopes = sorted(map(add, map(add, gains, gains), strongest[at][left - 1]))
            if 2 * score + sum(hopes[-left:]) <= 2 * best_score:
                return
            after = list(map(add, gains[1:], weights[at][at + 1 :]))
            visit(at + 1, [*chosen, order[at]], score + gains[0], after)
            gains, at = gains[next_group[at] - at :], next_group[at]

    visit(0, [], 0, [gains[i] for i in order])
    return best


def _strongest(weights: list[list[int]], at: int) -> list[tuple[int, ...]]:
    """For each count, the most that so many links can give each GPU from `at` on, among those GPUs."""
    sums = (accumulate(sorted(row[at:], reverse=True), initial=0) for row in weights[at:])
    return list(zip(*sums, strict=True))
