"""Which of a pod's containers can run at the same time.

A concurrency group is a set of container names. A pod is allocated what its heaviest group needs, so init
containers count as their maximum, and sidecars add up.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Set
from itertools import islice

ConcurrencyGroups = tuple[frozenset[str], ...]

_MOST_GROUPS = 64


def from_spec(init: Sequence[tuple[str, bool]], containers: Iterable[str]) -> ConcurrencyGroups:
    """`init` has each init container in order, with True for a sidecar."""
    concurrency_groups = []
    sidecars: set[str] = set()
    for name, is_sidecar in init:
        if is_sidecar:
            sidecars.add(name)
        else:
            concurrency_groups.append(frozenset({name, *sidecars}))
    return (*concurrency_groups, frozenset({*containers, *sidecars}))


def from_shared_ids(ids: Mapping[str, Set[Hashable]]) -> ConcurrencyGroups:
    """The kubelet gives one device ID to two containers only if they never run together."""
    together = {a: {b for b in ids if a != b and ids[a].isdisjoint(ids[b])} for a in ids}

    def cliques(chosen: frozenset[str], open_: set[str], done: set[str]) -> Iterator[frozenset[str]]:
        if not open_ and not done:
            yield chosen
            return
        pivot = max(sorted(open_ | done), key=lambda name: len(together[name] & open_))
        for name in sorted(open_ - together[pivot]):
            yield from cliques(chosen | {name}, open_ & together[name], done & together[name])
            open_, done = open_ - {name}, done | {name}

    found = tuple(islice(cliques(frozenset(), set(ids), set()), _MOST_GROUPS + 1))
    return found if len(found) <= _MOST_GROUPS else (frozenset(ids),)


def covering(concurrency_groups: ConcurrencyGroups, names: Iterable[str]) -> ConcurrencyGroups:
    """The groups, narrowed to these containers. One that no group mentions runs beside all the others."""
    wanted = frozenset(names)
    unplaced = wanted.difference(*concurrency_groups)
    narrowed = {(group & wanted) | unplaced for group in concurrency_groups or (frozenset(),)}
    return tuple(sorted((p for p in narrowed if p and not any(p < q for q in narrowed)), key=sorted))
