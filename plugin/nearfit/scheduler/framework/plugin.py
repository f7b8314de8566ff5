"""What a plugin is. It overrides the steps that it takes part in. Each step sees all the nodes."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from nearfit.model.allocation import Allocation
from nearfit.model.request import ContainerRequest, PodRequest
from nearfit.scheduler.framework.mix import Mix
from nearfit.scheduler.framework.nodes import View
from nearfit.scheduler.framework.pods import Pod
from nearfit.scheduler.framework.status import SUCCESS, Status, unschedulable
from nearfit.scheduler.framework.table import Mask, Numbers, Table

BEST_SCORE = 100


@dataclass(slots=True)
class Cycle:
    """One attempt for one pod."""

    pod: Pod
    request: PodRequest | None
    table: Table
    mix: Mix
    state: dict[Hashable, Any] = field(default_factory=dict)
    """Plugins' own. A value is replaced and never changed, so that a copy can share it."""
    room: dict[ContainerRequest, Mask] = field(default_factory=dict)
    """For each of its slices, the GPUs that could take it."""

    def on(self, table: Table) -> "Cycle":
        """A copy, for a question about other nodes."""
        return replace(self, table=table, state=dict(self.state), room={})


class Plugin:
    @property
    def name(self) -> str:
        return type(self).__name__


class Filter(Plugin, ABC):
    """For a rule across nodes, `pre_filter` looks at the cluster, and `add_pod` and `remove_pod` keep up."""

    is_cheap_to_explain: ClassVar[bool] = True
    is_cross_node: ClassVar[bool] = False

    def pre_filter(self, cycle: Cycle) -> Status:
        return SUCCESS

    def add_pod(self, cycle: Cycle, other: Pod, view: View) -> None:
        """Keeps what `pre_filter` worked out true if this pod were on the node."""

    def remove_pod(self, cycle: Cycle, other: Pod, view: View) -> None:
        """And if it were not."""

    @abstractmethod
    def filter(self, cycle: Cycle) -> Mask:
        """The nodes that may do. It can pass one that `check` or the node's own rule then turns down."""

    def if_empty(self, cycle: Cycle) -> Mask:
        """The nodes that might do with their pods gone. Preemption looks at no others."""
        return cycle.table.alive

    def holds(self, cycle: Cycle, *, empty: bool) -> Numbers | None:
        """At most how many such pods each node takes, now or with its pods gone. None if it sets no bound."""
        return None

    def check(self, cycle: Cycle, view: View, allocation: Allocation | None) -> Status:
        """The last word, on the placement itself."""
        return SUCCESS

    def is_exact(self, cycle: Cycle) -> bool:
        """Whether every node that it passes is sure to do."""
        return True

    def explain(self, cycle: Cycle, view: View) -> Status:
        """For a node that it did not pass."""
        return unschedulable(f"{self.name} turned it down")

    def closeness(self, cycle: Cycle) -> Numbers:
        """Nodes that it turned down for one kind of reason are told of through the closest of them."""
        return np.zeros(len(cycle.table))


class Scorer(Plugin, ABC):
    least_range: ClassVar[float] = 1e-9
    """Raw scores that lie closer together than this are not stretched over the whole scale."""

    def pre_score(self, cycle: Cycle, feasible: Mask) -> Status:
        return SUCCESS

    @abstractmethod
    def score(self, cycle: Cycle, feasible: Mask) -> Numbers:
        """For every column; higher is better."""

    def normalize(self, scores: Numbers) -> Numbers:
        """The feasible nodes', from 0 to 100."""
        best = scores.max()
        return BEST_SCORE - (best - scores) / max(best - scores.min(), self.least_range) * BEST_SCORE

    def gpu_costs(self, cycle: Cycle, ask: ContainerRequest, column: int) -> Numbers | None:
        """For each of that node's GPUs, if it cares which the slice takes; lower is better."""
        return None
