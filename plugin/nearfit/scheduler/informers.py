"""The informers that keep the cache current: nodes, pods and disruption budgets."""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from operator import attrgetter
from typing import Any

from nearfit.formats.annotation import STALE_SECONDS
from nearfit.kube.client import NODES, ApiServer
from nearfit.kube.informer import Informer
from nearfit.model import names
from nearfit.runtime.tasks import TaskRunner
from nearfit.scheduler.api_objects import PODS, UNFINISHED, read_budget, read_node, read_pod
from nearfit.scheduler.cache.cluster import Cache
from nearfit.scheduler.framework.node_info import Node
from nearfit.scheduler.framework.pods import Pod
from nearfit.scheduler.framework.victims import DisruptionBudget

_BUDGETS = "/apis/policy/v1/poddisruptionbudgets"


def _unless_stale(node: Node, now: float) -> Node:
    if node.state is None or now - node.published <= STALE_SECONDS:
        return node
    error = f"the node's {names.BOOKS} annotation is stale: it is over {STALE_SECONDS // 60} minutes old"
    return replace(node, state=None, state_error=error)


def read_once(server: ApiServer, now: float) -> Cache:
    cache = Cache()
    for node in server.list_all(NODES, "", read_node)[0]:
        cache.set_node(_unless_stale(node, now))
    for pod in server.list_all(PODS, UNFINISHED, read_pod)[0]:
        cache.set_pod(pod)
    return cache


class Informers:
    """Each informer reads on a thread of its own, and changes the cache only through `run_update`."""

    def __init__(
        self, server: ApiServer, run_update: Callable[..., object], clock: Callable[[], float]
    ) -> None:
        self.cache = Cache()
        self.budgets = functools.cache(self._index_budgets)
        """Returns the disruption budgets by namespace."""
        self.is_loading: Callable[[], bool] = lambda: False
        """Returns True while something else that the first answer needs is still being read."""
        self._clock = clock
        nodes = Informer(
            server, NODES, read_node, attrgetter("name"), on_change=self._node, run_update=run_update
        )
        pods = Informer(
            server,
            PODS,
            read_pod,
            attrgetter("uid"),
            field_selector=UNFINISHED,
            on_change=self._pod,
            run_update=run_update,
        )
        self._budgets = Informer(
            server,
            _BUDGETS,
            read_budget,
            attrgetter("namespace", "name"),
            on_change=lambda *_: self.budgets.cache_clear(),
            run_update=run_update,
        )
        self._informers: list[Informer[Any, Any]] = [nodes, pods, self._budgets]

    def start(self, tasks: TaskRunner) -> None:
        for informer in self._informers:
            informer.start(tasks)

    def not_ready_reason(self) -> str:
        """Returns why the cache cannot be trusted, or an empty string if it can."""
        if error := next((informer.error for informer in self._informers if informer.error), ""):
            return f"cannot follow the API server: {error}"
        has_synced = all(informer.has_synced for informer in self._informers)
        return "is still reading the cluster" if not has_synced or self.is_loading() else ""

    def expire(self) -> None:
        now = self._clock()
        if not self.not_ready_reason():
            self.cache.expire(now)
            for node in [
                node
                for node in self.cache.nodes.values()
                if now - node.published > STALE_SECONDS and node.state
            ]:
                self._node(node)

    def _node(self, node: Node, deleted: bool = False) -> None:
        if deleted:
            self.cache.remove_node(node.name)
        else:
            self.cache.set_node(_unless_stale(node, self._clock()))

    def _pod(self, pod: Pod, deleted: bool) -> None:
        if deleted:
            self.cache.remove_pod(pod.uid)
        else:
            self.cache.set_pod(pod)

    def _index_budgets(self) -> Mapping[str, Collection[DisruptionBudget]]:
        index: dict[str, list[DisruptionBudget]] = {}
        for budget in self._budgets.items.values():
            index.setdefault(budget.namespace, []).append(budget)
        return index
