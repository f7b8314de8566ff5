"""The plugin interface. A plugin overrides the steps that it needs, and each step sees all nodes at once."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from nearfit.model.allocation import Allocation
from nearfit.model.request import ContainerRequest, PodRequest
from nearfit.model.units import GIB, WHOLE_PERCENT
from nearfit.scheduler.framework.node_info import NodeInfo
from nearfit.scheduler.framework.node_table import Mask, NodeTable, Numbers
from nearfit.scheduler.framework.pods import Pod
from nearfit.scheduler.framework.request_histogram import RequestHistogram
from nearfit.scheduler.framework.status import SUCCESS, Status, unschedulable

BEST_SCORE = 100


@dataclass(slots=True)
class CycleContext:
    """What the plugins of one scheduling cycle share."""

    pod: Pod
    request: PodRequest | None
    table: NodeTable
    histogram: RequestHistogram
    state: dict[Hashable, Any] = field(default_factory=dict)
    """Plugins keep their own data here. They replace a value and never change it, so copies can share it."""
    fitting_gpus: dict[ContainerRequest, Mask] = field(default_factory=dict)
    """For each of the pod's slices, the GPUs that could take it."""

    def gib_taken(self) -> Numbers | int:
        """About how many GiB of each node's sliceable GPUs the pod would take."""
        table, count = self.table, self.pod.whole_gpus
        taken = count * table.largest_gpu * table.has_one_pool if count else 0
        for wanted in self.request.slices if self.request else ():
            each = wanted.gpu_memory // GIB or table.largest_gpu * wanted.percent // WHOLE_PERCENT
            taken = taken + wanted.gpus * each
        return taken

    def on(self, table: NodeTable) -> "CycleContext":
        """Returns a copy for use with another table."""
        return replace(self, table=table, state=dict(self.state), fitting_gpus={})


class Plugin:
    @property
    def name(self) -> str:
        return type(self).__name__


class Filter(Plugin, ABC):
    """A cross-node filter reads the cluster in `pre_filter`, and follows `add_pod` and `remove_pod`."""

    is_cheap_to_explain: ClassVar[bool] = True
    is_cross_node: ClassVar[bool] = False

    def pre_filter(self, context: CycleContext) -> Status:
        return SUCCESS

    def add_pod(self, context: CycleContext, other: Pod, info: NodeInfo) -> None:
        """Updates the result of `pre_filter` as if this pod were on the node."""

    def remove_pod(self, context: CycleContext, other: Pod, info: NodeInfo) -> None:
        """Updates the result of `pre_filter` as if this pod had left the node."""

    @abstractmethod
    def filter(self, context: CycleContext) -> Mask:
        """Returns the nodes that may fit. `check` or the node's own fit rule can still reject one."""

    def if_empty(self, context: CycleContext) -> Mask:
        """Returns the nodes that might fit if they had no pods. Preemption looks at no others."""
        return context.table.alive

    def capacity(self, context: CycleContext, *, empty: bool) -> Numbers | None:
        """Bounds the number of such pods on each node, as it is or empty. None means no bound."""
        return None

    def check(self, context: CycleContext, info: NodeInfo, allocation: Allocation | None) -> Status:
        """Accepts or rejects the allocation that the fit rule has made."""
        return SUCCESS

    def is_exact(self, context: CycleContext) -> bool:
        """Whether every node that `filter` passes is certain to fit."""
        return True

    def explain(self, context: CycleContext, info: NodeInfo) -> Status:
        """Explains why `filter` rejected the node."""
        return unschedulable(f"the plugin {self.name} rejected the node")

    def closeness(self, context: CycleContext) -> Numbers:
        """Ranks the rejected nodes. If there are many, only the closest to fitting is explained."""
        return np.zeros(len(context.table))


class Scorer(Plugin, ABC):
    least_range: ClassVar[float] = 1e-9
    """Raw scores that lie closer together than this are not stretched over the whole scale."""
    spares_idle_gpus: ClassVar[bool] = True
    """On a node with one pool, `gpu_costs` chooses only among the GPUs that are already sliced."""

    def pre_score(self, context: CycleContext, feasible: Mask) -> Status:
        return SUCCESS

    @abstractmethod
    def score(self, context: CycleContext, feasible: Mask) -> Numbers:
        """Returns a raw score for every column. Higher is better."""

    def normalize(self, scores: Numbers) -> Numbers:
        """Scales the feasible nodes' raw scores to the range from 0 to 100."""
        best = scores.max()
        return BEST_SCORE - (best - scores) / max(best - scores.min(), self.least_range) * BEST_SCORE

    def gpu_costs(self, context: CycleContext, gpu_slice: ContainerRequest, column: int) -> Numbers | None:
        """Returns the cost of putting the slice on each GPU of the node, or None if they are equal."""
        return None
