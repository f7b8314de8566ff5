"""Telling our own list of nvidia.com/gpu from another plugin's. The kubelet keeps only the latest."""

from collections.abc import Callable, Collection, Set
from math import inf

# The kubelet's checkpoint has a list well within this time of our sending it.
_LAG_SECONDS = 60


class OwnLists:
    """The kubelet's checkpoint shows a list as its healthy IDs."""

    def __init__(self, clock: Callable[[], float], earlier: Set[str]) -> None:
        """`earlier` has every ID that the last instance may have listed."""
        self._clock, self._earlier, self._earlier_until = clock, earlier, clock() + _LAG_SECONDS
        self._until: dict[frozenset[str], float] = {}

    def add(self, healthy: frozenset[str]) -> None:
        now = self._clock()
        recent = {ids: min(until, now + _LAG_SECONDS) for ids, until in self._until.items() if until > now}
        self._until = recent | {healthy: inf}

    def includes(self, registered: Collection[str]) -> bool:
        """A list that was ours stays ours for as long as it stays registered."""
        ids, now = frozenset(registered), self._clock()
        until = self._until.get(ids, self._earlier_until if ids <= self._earlier else now)
        if until > now:
            self._until[ids] = max(until, now + _LAG_SECONDS)
        return until > now
