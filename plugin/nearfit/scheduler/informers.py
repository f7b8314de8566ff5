"""The cluster's books, kept level with the API server."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from nearfit.formats.annotation import STALE_SECONDS
from nearfit.kube.client import NODES, ApiServer, Reflector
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
        self._clock, self._unlisted = clock, {NODES, PODS, _BUDGETS}
        kinds: list[tuple[str, str, Any, Any, Any]] = [
            (NODES, "", read_node, self._list_nodes, self._node),
            (PODS, UNFINISHED, read_pod, self._list_pods, self._pod),
            (_BUDGETS, "", read_budget, self._list_budgets, self._budget),
        ]
        self._followers = [
            Reflector(
                server, path, selector, read, partial(hand_over, on_list), partial(hand_over, on_change)
            )
            for path, selector, read, on_list, on_change in kinds
        ]

    def start(self) -> None:
        for follower in self._followers:
            follower.start()

    @property
    def trouble(self) -> str:
        """Why the books cannot be trusted now."""
        if error := next((follower.error for follower in self._followers if follower.error), ""):
            return f"cannot follow the API server: {error}"
        return "is still reading the cluster" if self._unlisted or self.is_loading() else ""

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

    def _list_nodes(self, nodes: list[Node]) -> None:
        self.cluster.keep_only(nodes={node.name for node in nodes})
        for node in nodes:
            self._node(node)
        self._unlisted.discard(NODES)

    def _node(self, node: Node, deleted: bool = False) -> None:
        if deleted:
            self.cluster.remove_node(node.name)
        else:
            self.cluster.set_node(_unless_stale(node, self._clock()))

    def _list_pods(self, pods: list[Pod]) -> None:
        self.cluster.keep_only(pods={pod.uid for pod in pods})
        for pod in pods:
            self.cluster.set_pod(pod)
        self._unlisted.discard(PODS)

    def _pod(self, pod: Pod, deleted: bool) -> None:
        if deleted:
            self.cluster.remove_pod(pod.uid)
        else:
            self.cluster.set_pod(pod)

    def _list_budgets(self, budgets: list[tuple[str, Budget]]) -> None:
        self.budgets.clear()
        for found in budgets:
            self._budget(found, deleted=False)
        self._unlisted.discard(_BUDGETS)

    def _budget(self, found: tuple[str, Budget], deleted: bool) -> None:
        namespace, budget = found
        self.budgets.setdefault(namespace, {})[budget.name] = budget
        if deleted:
            del self.budgets[namespace][budget.name]
