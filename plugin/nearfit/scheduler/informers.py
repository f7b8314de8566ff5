"""The cluster's books, kept level with the API server."""

from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter
from typing import Any

from nearfit.formats.annotation import STALE_SECONDS
from nearfit.kube.client import NODES, ApiServer
from nearfit.kube.informer import Informer
from nearfit.runtime.tasks import TaskRunner
from nearfit.scheduler.api_objects import PODS, UNFINISHED, read_budget, read_node, read_pod
from nearfit.scheduler.framework.cluster import Cluster
from nearfit.scheduler.framework.nodes import Node
from nearfit.scheduler.framework.pods import Pod
from nearfit.scheduler.framework.victims import Budget

_BUDGETS = "/apis/policy/v1/poddisruptionbudgets"


def _unless_stale(node: Node, now: float) -> Node:
    if node.state is None or now - node.published <= STALE_SECONDS:
        return node
    return replace(node, state=None, trouble=f"its books are stale: over {STALE_SECONDS // 60} minutes old")


def read_once(server: ApiServer, now: float) -> Cluster:
    cluster = Cluster()
    for node in server.list_all(NODES, "", read_node)[0]:
        cluster.set_node(_unless_stale(node, now))
    for pod in server.list_all(PODS, UNFINISHED, read_pod)[0]:
        cluster.set_pod(pod)
    return cluster


class Mirror:
    """The watches read on threads of their own. Everything else happens where `hand_over` runs it."""

    def __init__(
        self, server: ApiServer, hand_over: Callable[..., object], clock: Callable[[], float]
    ) -> None:
        self.cluster = Cluster()
        self.budgets: dict[str, dict[str, Budget]] = {}
        self.is_loading: Callable[[], bool] = lambda: False
        """For whatever else must be read before the first answer."""
        self._clock = clock
        self._informers: list[Informer[Any, Any]] = [
            Informer(
                server, NODES, read_node, attrgetter("name"), on_change=self._node, run_update=hand_over
            ),
            Informer(
                server,
                PODS,
                read_pod,
                attrgetter("uid"),
                field_selector=UNFINISHED,
                on_change=self._pod,
                run_update=hand_over,
            ),
            Informer(
                server,
                _BUDGETS,
                read_budget,
                lambda found: (found[0], found[1].name),
                on_change=self._budget,
                run_update=hand_over,
            ),
        ]

    def start(self, tasks: TaskRunner) -> None:
        for informer in self._informers:
            informer.start(tasks)

    @property
    def trouble(self) -> str:
        """Why the books cannot be trusted now."""
        if error := next((informer.error for informer in self._informers if informer.error), ""):
            return f"cannot follow the API server: {error}"
        has_synced = all(informer.has_synced for informer in self._informers)
        return "is still reading the cluster" if not has_synced or self.is_loading() else ""

    def age(self) -> None:
        now = self._clock()
        if not self.trouble:
            self.cluster.expire(now)
            for node in [
                node
                for node in self.cluster.nodes.values()
                if now - node.published > STALE_SECONDS and node.state
            ]:
                self._node(node)

    def _node(self, node: Node, deleted: bool = False) -> None:
        if deleted:
            self.cluster.remove_node(node.name)
        else:
            self.cluster.set_node(_unless_stale(node, self._clock()))

    def _pod(self, pod: Pod, deleted: bool) -> None:
        if deleted:
            self.cluster.remove_pod(pod.uid)
        else:
            self.cluster.set_pod(pod)

    def _budget(self, found: tuple[str, Budget], deleted: bool) -> None:
        namespace, budget = found
        self.budgets.setdefault(namespace, {})[budget.name] = budget
        if deleted:
            del self.budgets[namespace][budget.name]
