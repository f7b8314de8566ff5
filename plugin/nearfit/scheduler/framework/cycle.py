"""The scheduling cycle of one pod: PreFilter, Filter, PreScore and Score, then the node's own fit rule."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from nearfit.model import names
from nearfit.model.allocation import Allocation
from nearfit.model.errors import NearfitError
from nearfit.model.plan import Plan
from nearfit.model.policies import DEFAULT_POLICY, POLICIES
from nearfit.model.request import GpuPolicy, InvalidRequest, PodRequest
from nearfit.placement.fit import Refusal
from nearfit.scheduler.framework import plugins
from nearfit.scheduler.framework.constraints import parse_constraints
from nearfit.scheduler.framework.node_info import NodeInfo
from nearfit.scheduler.framework.node_table import Mask, NodeTable, Numbers
from nearfit.scheduler.framework.plugin import BEST_SCORE, CycleContext, Filter, Plugin, Scorer
from nearfit.scheduler.framework.pods import Pod
from nearfit.scheduler.framework.request_histogram import RequestHistogram
from nearfit.scheduler.framework.search_budget import OutOfTime, SearchBudget
from nearfit.scheduler.framework.status import Code, Status, merge, unresolvable, unschedulable

_VERY_MANY = 100_000


class PluginError(NearfitError):
    pass


@dataclass(frozen=True, slots=True)
class Profile:
    filters: tuple[str, ...] = plugins.BASE_FILTERS
    """The filters run in this order, followed by any that the pod asks for."""
    scorers: Mapping[str, int] = field(default_factory=lambda: POLICIES[DEFAULT_POLICY])
    clock: Callable[[], float] = float
    record: Callable[[str, str, float], object] = lambda step, plugin, seconds: None
    """Gets each plugin step's duration, and must not block."""


class Choice(NamedTuple):
    column: int
    allocation: Allocation | None


class SchedulingCycle:
    """One attempt to schedule one pod. `status` says whether the pod's request is valid."""

    def __init__(
        self,
        profile: Profile,
        pod: Pod,
        table: NodeTable,
        histogram: RequestHistogram,
        skip: Collection[str] = (),
    ) -> None:
        self._profile = profile
        self.context = CycleContext(pod, None, table, histogram)
        self.search_budget = SearchBudget(profile.clock, table.progress(pod.shape))
        self.filters: list[Filter] = []
        self._scorers: dict[Scorer, int] = {}
        self._scored: list[Scorer] = []
        self.rejected: list[tuple[Filter, Mask]] = []
        self.refused: dict[int, Status] = {}
        """The nodes that passed the filters, but failed the fit rule or a plugin's `check`."""
        try:
            self.status = self._prepare(skip)
        except InvalidRequest as error:
            self.status = unresolvable(str(error))

    def _prepare(self, skip: Collection[str]) -> Status:
        context, profile = self.context, self._profile
        annotations = context.pod.annotations
        if request := context.pod.request():
            # Only the scheduler makes plans. A plan on an unscheduled pod was copied from another pod.
            context.request = replace(request, options=replace(request.options, plan=None))
        hard = parse_constraints(annotations, names.HARD_CONSTRAINTS, plugins.HARD)
        soft = parse_constraints(annotations, names.SOFT_CONSTRAINTS, plugins.SOFT)
        spreads = request is not None and request.options.gpu_policy is GpuPolicy.SPREAD
        weights = {**(POLICIES["spread"] if spreads else profile.scorers), **soft}
        self._scorers = {plugins.SCORERS[name]: weight for name, weight in weights.items()}
        for name in dict.fromkeys([*profile.filters, *hard]):
            if name not in skip:
                status = self._run(plugins.FILTERS[name], "pre_filter", context)
                if status.failed:
                    return status
                self.filters += [plugins.FILTERS[name]] if status.code is not Code.SKIP else []
        return Status()

    def _run(self, plugin: Plugin, step: str, *args: object) -> Any:
        began = self._profile.clock()
        result = getattr(plugin, step)(*args)
        self._profile.record(step, plugin.name, self._profile.clock() - began)
        if isinstance(result, Status) and (
            result.code is Code.ERROR or (result.failed and step == "pre_score")
        ):
            raise PluginError(f"the plugin {plugin.name} failed in {step}: {result.message}")
        return result

    @property
    def is_exact(self) -> bool:
        return all(plugin.is_exact(self.context) for plugin in self.filters)

    def filter(self, candidates: Mask) -> Mask:
        """Returns the feasible nodes. The first plugin that rejects a node gives the reason."""
        feasible, self.rejected = candidates & self.context.table.alive, []
        for plugin in self.filters:
            passed = self._run(plugin, "filter", self.context)
            self.rejected.append((plugin, feasible & ~passed))
            feasible = feasible & passed
        return feasible

    def for_pod(self, pod: Pod) -> "SchedulingCycle":
        """Starts a cycle for another pod of the gang, on the table as it stands."""
        return SchedulingCycle(self._profile, pod, self.context.table, self.context.histogram)

    def copy(self) -> "SchedulingCycle":
        """Returns a copy, whose calls of `assume` do not affect this cycle."""
        other = copy.copy(self)
        other.context = replace(self.context, state=dict(self.context.state))
        return other

    def assume(self, placed: Collection[tuple[Pod, NodeInfo]], feasible: Mask) -> Mask:
        """Returns the nodes that the cross-node filters still pass, once these pods have been placed."""
        for plugin in self.filters:
            if plugin.is_cross_node:
                for pod, info in placed:
                    plugin.add_pod(self.context, pod, info)
                feasible = feasible & plugin.filter(self.context)
        return feasible

    def capacity(self, among: Mask, *, empty: bool = False) -> Numbers:
        """Returns an upper bound on the number of such pods that each node can take."""
        bounds = (plugin.capacity(self.context, empty=empty) for plugin in self.filters)
        return np.minimum.reduce(
            [among * _VERY_MANY, *(bound for bound in bounds if bound is not None)]
        ).clip(0)

    def if_empty(self) -> Mask:
        return np.logical_and.reduce(
            [self.context.table.alive, *(plugin.if_empty(self.context) for plugin in self.filters)]
        )

    def score(self, feasible: Mask) -> tuple[Numbers, Numbers]:
        """Returns the feasible columns in order, and their weighted mean scores from 0 to 100."""
        columns, self._scored = np.flatnonzero(feasible), []
        total, weights = np.zeros(len(columns)), 0
        for plugin, weight in (
            sorted(self._scorers.items(), key=lambda item: -item[1]) if len(columns) else ()
        ):
            if self._run(plugin, "pre_score", self.context, feasible).code is not Code.SKIP:
                scores = plugin.normalize(self._run(plugin, "score", self.context, feasible)[columns])
                if not 0 <= scores.min() <= scores.max() <= BEST_SCORE:
                    raise PluginError(f"the plugin {plugin.name} gave a score outside 0 to {BEST_SCORE}")
                total, weights = total + weight * scores.astype(float), weights + weight
                self._scored.append(plugin)
        return columns, total / max(1, weights)

    def choices(self, feasible: Mask) -> Iterator[Choice]:
        """Yields the nodes that really fit, best first.

        The earliest wins a tie, so later nodes stay empty.
        """
        columns, scores = self.score(feasible)
        if len(columns):
            first = int(columns[scores.argmax()])
            yield from self._placed_on(first)
            for column in columns[np.argsort(-scores, kind="stable")][1:].tolist():
                yield from self._placed_on(column)

    def choice(self, feasible: Mask) -> Choice | None:
        """Returns the best node, or None if none is found in time."""
        try:
            return next(self.choices(feasible), None)
        except OutOfTime:
            return None

    def _placed_on(self, column: int) -> Iterator[Choice]:
        outcome = self.place_on(self.context.table.info(column), self._with_plan(column))
        if isinstance(outcome, Status):
            self.refused[column] = outcome
        else:
            yield Choice(column, outcome)

    def _with_plan(self, column: int) -> PodRequest | None:
        """Adds the best GPU to the request, since a node's score may hold only for that GPU."""
        request = self.context.request
        if request is None or len(request.slices) != 1 or request.slices[0].gpus != 1:
            return request
        gpu_slice, table = request.slices[0], self.context.table
        for plugin in self._scored:
            if (costs := plugin.gpu_costs(self.context, gpu_slice, column)) is not None:
                fitting = self.context.fitting_gpus[gpu_slice][:, column]
                if plugin.spares_idle_gpus and table.has_one_pool[column]:
                    fitting = fitting & ~table.idle[:, column]
                    if not fitting.any():
                        # The fit rule knows which idle GPU breaks the fewest links.
                        return request
                gpu = table.info(column).state.machine.gpus[int(np.where(fitting, costs, np.inf).argmin())]
                return replace(
                    request, options=replace(request.options, plan=Plan({gpu_slice.container: (gpu.uuid,)}))
                )
        return request

    def place_on(
        self,
        info: NodeInfo,
        request: PodRequest | None,
        context: CycleContext | None = None,
        pod: Pod | None = None,
    ) -> Allocation | Status | None:
        table = self.context.table
        is_listed = info is table.info(table.columns[info.node.name])
        outcome = (self.search_budget.fit if is_listed else NodeInfo.fit)(
            info, pod or self.context.pod, request
        )
        if isinstance(outcome, Refusal):
            return plugins.refusal_status(outcome)
        status = merge(plugin.check(context or self.context, info, outcome) for plugin in self.filters)
        return status if status.failed else outcome

    def what_if(
        self, info: NodeInfo, gone: Collection[Pod], request: PodRequest | None
    ) -> Allocation | Status | None:
        """Tries the pod on this node as if the pods in `gone` had ended.

        `info` may hold pods that the table does not.
        """
        after = info.minus({pod.uid for pod in gone}).with_pending_pods()
        context, listed = (
            self.context.on(NodeTable([after])),
            self.context.table.info(self.context.table.columns[info.node.name]),
        )
        for plugin in self.filters:
            for uid in listed.pods.keys() - after.pods.keys():
                plugin.remove_pod(context, listed.pods[uid], info)
            for uid in after.pods.keys() - listed.pods.keys():
                plugin.add_pod(context, after.pods[uid], info)
        for plugin in self.filters:
            if not plugin.filter(context)[0]:
                return unschedulable(plugin.name)
        return self.place_on(after, request, context)

    def why(self, column: int) -> Status:
        """Explains why a node is not among the choices."""
        plugin = next((plugin for plugin, rejected in self.rejected if rejected[column]), None)
        return (
            plugin.explain(self.context, self.context.table.info(column)) if plugin else self.refused[column]
        )
