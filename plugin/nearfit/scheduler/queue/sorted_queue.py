"""The sorted queue: by priority, then by the namespace's share of the GPUs, then by age.

The workloads of one namespace and shape form a lane. If the first of a lane does not fit, none does, so the
whole lane is marked inadmissible in one step however long it is.
"""

import contextlib
import heapq
from collections.abc import Hashable, Iterator
from typing import Generic, NamedTuple, TypeVar

from sortedcontainers import SortedList

_Item = TypeVar("_Item", bound=Hashable)


class Position(NamedTuple):
    rank: int
    """The priority, negated."""
    created: float
    number: int
    """This is unique, and orders the workloads that were created in the same second."""


class Queue(Generic[_Item]):
    def __init__(self) -> None:
        self._entries: dict[_Item, tuple[Position, tuple[str, Hashable]]] = {}
        self._items: dict[int, _Item] = {}
        self._lanes: dict[tuple[str, Hashable], SortedList] = {}
        self._inadmissible: set[tuple[str, Hashable]] = set()
        self._heads: dict[str, SortedList] = {}
        """By namespace, the first workload of each lane that is not inadmissible."""
        self._shares: dict[str, int] = {}
        self._top = SortedList()

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def inadmissible_lanes(self) -> int:
        return len(self._inadmissible)

    def first(self) -> _Item | None:
        return self._items[self._top[0][-1]] if self._top else None

    def head_of(self, item: _Item) -> _Item:
        return self._items[self._lanes[self._entries[item][1]][0].number]

    def in_order(self) -> list[_Item]:
        """Returns every item, inadmissible or not, in the order that the current shares give."""
        keys = (self._key(position, lane[0]) for position, lane in self._entries.values())
        return [self._items[key[-1]] for key in sorted(keys)]

    def add(self, item: _Item, position: Position, namespace: str, shape: Hashable) -> None:
        lane = namespace, shape
        self._entries[item], self._items[position.number] = (position, lane), item
        with self._changing(lane):
            self._lanes.setdefault(lane, SortedList()).add(position)

    def remove(self, item: _Item) -> None:
        position, lane = self._entries.pop(item)
        del self._items[position.number]
        with self._changing(lane):
            self._lanes[lane].remove(position)
            if not self._lanes[lane]:
                del self._lanes[lane]
                self._inadmissible.discard(lane)

    def mark_inadmissible(self, item: _Item) -> None:
        with self._changing(lane := self._entries[item][1]):
            self._inadmissible.add(lane)

    def requeue_inadmissible(self, most: int | None = None) -> None:
        """Requeues all inadmissible lanes, or only the first `most`."""
        first = heapq.nsmallest(
            most or 0, self._inadmissible, key=lambda lane: self._key(self._lanes[lane][0], lane[0])
        )
        for lane in list(self._inadmissible) if most is None else first:
            with self._changing(lane):
                self._inadmissible.remove(lane)

    def add_share(self, namespace: str, amount: int) -> None:
        with self._relisting(namespace):
            if share := self._shares.pop(namespace, 0) + amount:
                self._shares[namespace] = share

    def _key(self, position: Position, namespace: str) -> tuple[int, int, float, int]:
        return position.rank, self._shares.get(namespace, 0), position.created, position.number

    @contextlib.contextmanager
    def _relisting(self, namespace: str) -> Iterator[SortedList]:
        if heads := self._heads.pop(namespace, None) or SortedList():
            self._top.remove(self._key(heads[0], namespace))
        yield heads
        if heads:
            self._heads[namespace] = heads
            self._top.add(self._key(heads[0], namespace))

    @contextlib.contextmanager
    def _changing(self, lane: tuple[str, Hashable]) -> Iterator[None]:
        with self._relisting(lane[0]) as heads:
            if lane in self._lanes and lane not in self._inadmissible:
                heads.remove(self._lanes[lane][0])
            yield
            if lane in self._lanes and lane not in self._inadmissible:
                heads.add(self._lanes[lane][0])
