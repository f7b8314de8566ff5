"""What a plugin is. It overrides the steps that it takes part in. Each step sees all the nodes."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from nearfit.model.allocation import Allocation
from nearfit.model.request import ContainerRequest, PodRequest
from nearfit.scheduler.framework.node_info import NodeInfo
from nearfit.scheduler.framework.node_table import Mask, NodeTable, Numbers
from nearfit.scheduler.framework.pods import Pod
from nearfit.scheduler.framework.request_histogram import RequestHistogram
from nearfit.scheduler.framework.status import SUCCESS, Status, unschedulable

BEST_SCORE = 100


@dataclass(slots=True)
class CycleContext:
    """One attempt for one pod."""

    pod: Pod
    request: PodRequest | None
    table: NodeTable
    histogram: RequestHistogram
    state: dict[Hashable, Any] = field(default_factory=dict)
    """Plugins' own. A value is replaced and never changed, so that a copy can share it."""
    fitting_gpus: dict[ContainerRequest, Mask] = field(default_factory=dict)
    """For each of its slices, the GPUs that could take it."""

    def on(self, table: NodeTable) -> "CycleContext":
        """A copy, for a question about other nodes."""
        return replace(self, table=table, state=dict(self.state), fitting_gpus={})


class Plugin:
    @property
    def name(self) -> str:
        return type(self).__name__


class Filter(Plugin, ABC):
    """For a rule across nodes, `pre_filter` looks at the cluster, and `add_pod` and `remove_pod` keep up."""

    is_cheap_to_explain: ClassVar[bool] = True
    is_cross_node: ClassVar[bool] = False

    def pre_filter(self, context: CycleContext) -> Status:
        return SUCCESS

    def add_pod(self, context: CycleContext, other: Pod, info: NodeInfo) -> None:
        """Keeps what `pre_filter` worked out true if this pod were on the node."""

    def remove_pod(self, context: CycleContext, other: Pod, info: NodeInfo) -> None:
        """And if it were not."""

    @abstractmethod
    def filter(self, context: CycleContext) -> Mask:
        """The nodes that may do. It can pass one that `check` or the node's own rule then turns down."""

    def if_empty(self, context: CycleContext) -> Mask:
        """The nodes that might do with their pods gone. Preemption looks at no others."""
        return context.table.alive

    def capacity(self, context: CycleContext, *, empty: bool) -> Numbers | None:
        """At most how many such pods each node takes, now or with its pods gone. None if it sets no bound."""
        return None

    def check(self, context: CycleContext, info: NodeInfo, allocation: Allocation | None) -> Status:
        """The last word, on the placement itself."""
        return SUCCESS

    def is_exact(self, context: CycleContext) -> bool:
        """Whether every node that it passes is sure to do."""
        return True

    def explain(self, context: CycleContext, info: NodeInfo) -> Status:
        """For a node that it did not pass."""
        return unschedulable(f"{self.name} turned it down")

    def closeness(self, context: CycleContext) -> Numbers:
        """Nodes that it turned down for one kind of reason are told of through the closest of them."""
        return np.zeros(len(context.table))


class Scorer(Plugin, ABC):
    least_range: ClassVar[float] = 1e-9
    """Raw scores that lie closer together than this are not stretched over the whole scale."""

    def pre_score(self, context: CycleContext, feasible: Mask) -> Status:
        return SUCCESS

    @abstractmethod
    def score(self, context: CycleContext, feasible: Mask) -> Numbers:
        """For every column; higher is better."""

    def normalize(self, scores: Numbers) -> Numbers:
        """The feasible nodes', from 0 to 100."""
        best = scores.max()
        return BEST_SCORE - (best - scores) / max(best - scores.min(), self.least_range) * BEST_SCORE

    def gpu_costs(self, context: CycleContext, gpu_slice: ContainerRequest, column: int) -> Numbers | None:
        """For each of that node's GPUs, if it cares which the slice takes; lower is better."""
        return None
