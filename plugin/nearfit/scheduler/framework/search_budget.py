"""Bounds the time that one pod's search may take from all other pods.

For a pod with many containers, the filters pass nodes that only a slow search can reject. Those rejections
are remembered, so each attempt gets further than the one before.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from nearfit.model.allocation import Allocation
from nearfit.model.errors import NearfitError
from nearfit.model.request import PodRequest
from nearfit.model.state import NodeState
from nearfit.placement.fit import Refusal
from nearfit.scheduler.framework.node_info import NodeInfo
from nearfit.scheduler.framework.pods import Pod

BUDGET_SECONDS = 0.5


class OutOfTime(NearfitError):
    def __init__(self) -> None:
        super().__init__("the pod's containers are slow to place, and not every node has been tried yet")


@dataclass(slots=True)
class SearchProgress:
    """What earlier attempts have found out for the pods of one shape."""

    refusals: dict[str, tuple[NodeState, Refusal]] = field(default_factory=dict)
    searched: int = 0
    """How many nodes had no victims, in searches that ran out of time."""


@dataclass(slots=True)
class SearchBudget:
    clock: Callable[[], float]
    progress: SearchProgress
    _wasted: float = 0
    _search_ends: float = float("inf")

    def fit(self, info: NodeInfo, pod: Pod, request: PodRequest | None) -> Allocation | Refusal | None:
        known = self.progress.refusals.get(info.node.name)
        if known and known[0] is info.state:
            return known[1]
        if self._wasted > BUDGET_SECONDS:
            raise OutOfTime
        began, outcome = self.clock(), info.fit(pod, request)
        if isinstance(outcome, Refusal):
            self.progress.refusals[info.node.name] = info.state, outcome
            self._wasted += self.clock() - began
        return outcome

    @property
    def is_late(self) -> bool:
        return self.clock() > self._search_ends

    def within_budget(self, columns: Sequence[int]) -> Iterator[int]:
        """Yields the nodes to search for victims until time is up. The next search continues from there."""
        self._search_ends = self.clock() + BUDGET_SECONDS
        start, self.progress.searched = self.progress.searched % max(1, len(columns)), 0
        for count, column in enumerate([*columns[start:], *columns[:start]]):
            if count and self.is_late:
                self.progress.searched = start + count
                return
            yield column
