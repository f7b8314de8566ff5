"""A node with everything that is, or is about to be, on it."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from nearfit.model.allocation import SLICES, WHOLE_GPUS, Allocation, DeviceShare
from nearfit.model.machine import Pool
from nearfit.model.request import InvalidRequest, PodRequest
from nearfit.model.state import NodeState
from nearfit.model.units import GpuUuid, PodUid
from nearfit.placement.fit import Refusal, place
from nearfit.placement.links import best_set, least_linked_first
from nearfit.scheduler.framework.affinity import Taint
from nearfit.scheduler.framework.pods import Pod


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    cpu: int = 0
    memory: int = 0
    most_pods: int = 110
    state: NodeState | None = None
    """As it published them."""
    trouble: str = ""
    """Why it has none that can be believed."""
    published: float = 0
    whole_gpus: int = 0
    """As the kubelet counts them, whichever plugin serves them."""
    labels: Mapping[str, str] = field(default_factory=dict)
    taints: tuple[Taint, ...] = ()
    others: tuple[tuple[str, int], ...] = ()


class Free(NamedTuple):
    """What kube-scheduler counts."""

    cpu: int
    memory: int
    whole: int
    pods: int

    def after(self, pods: Iterable[Pod], sign: int = 1) -> "Free":
        cpu, memory, whole, count = self
        for pod in pods:
            cpu, memory = cpu - sign * pod.cpu, memory - sign * pod.memory
            whole, count = whole - sign * pod.whole_gpus, count - sign
        return Free(cpu, memory, whole, count)


@dataclass(frozen=True, slots=True)
class View:
    node: Node
    state: NodeState
    pods: Mapping[PodUid, Pod]
    free: Free

    @classmethod
    def of(cls, node: Node, pods: Iterable[Pod]) -> "View":
        """The node is right about the pods that it has placed. The others follow, in this order."""
        known = {pod.uid: pod for pod in pods}
        free = Free(node.cpu, node.memory, node.whole_gpus, node.most_pods).after(known.values())
        return cls(node, node.state or NodeState(), known, free).with_waiters()

    def with_waiters(self) -> "View":
        """Bound pods that have no grant take what room there is before any newcomer."""
        view = self
        for pod in self.pods.values() if self.node.state else ():
            if pod.limits and pod.uid not in view.state.of(SLICES):
                try:
                    outcome = view.fit(pod, pod.request())
                except InvalidRequest:
                    continue
                state = view.booked(pod, outcome if isinstance(outcome, Allocation) else None)
                view = view if state is view.state else replace(view, state=state)
        return view

    @property
    def others_free(self) -> dict[str, int]:
        """Of the further resources that the node lists."""
        free = dict(self.node.others)
        for name, size in (pair for pod in self.pods.values() for pair in pod.others):
            if name in free:
                free[name] -= size
        return free

    @property
    def model(self) -> str:
        return next((gpu.name for gpu in self.state.machine.gpus), "")

    @property
    def leaving(self) -> set[PodUid]:
        """Those that are ending, or that the API server has let go and the node has not."""
        held = {*self.state.of(SLICES), *self.state.of(WHOLE_GPUS)}
        return {pod.uid for pod in self.pods.values() if pod.terminating} | (held - self.pods.keys())

    def whole_gpus_for(self, pod: Pod) -> tuple[GpuUuid, ...]:
        """Those that it has, or that the kubelet is likely to give it."""
        state, count = self.state, pod.whole_gpus
        if held := state.of(WHOLE_GPUS).get(pod.uid):
            return held.whole_gpus
        pool = (gpu for gpu in state.machine.gpus if count and gpu.pool is Pool.WHOLE and not gpu.unavailable)
        free = [gpu.uuid for gpu in pool if gpu.uuid not in state.held_whole]
        return best_set(state.machine.links, least_linked_first(state.machine.links, free), count)

    def fit(self, pod: Pod, request: PodRequest | None) -> Allocation | Refusal | None:
        """By the node's own rule. None for a pod that asks it for nothing."""
        if request is None:
            return None
        if self.node.state is None:
            return Refusal(self.node.trouble)
        return place(
            self.state, replace(request, whole_gpus=self.whole_gpus_for(pod)) if pod.whole_gpus else request
        )

    def booked(self, pod: Pod, allocation: Allocation | None) -> NodeState:
        state = self.state.with_allocation(allocation) if allocation else self.state
        if pod.whole_gpus and pod.uid not in state.of(WHOLE_GPUS) and (gpus := self.whole_gpus_for(pod)):
            state = state.with_allocation(
                Allocation(pod.uid, (DeviceShare.of_whole("", gpus),), source=WHOLE_GPUS)
            )
        return state

    def plus(self, pod: Pod, allocation: Allocation | None) -> "View":
        """Whether or not the grant fits."""
        return View(
            self.node, self.booked(pod, allocation), {**self.pods, pod.uid: pod}, self.free.after([pod])
        )

    def minus(self, uids: Collection[PodUid]) -> "View":
        free = self.free.after((self.pods[uid] for uid in uids if uid in self.pods), -1)
        state = self.state.without(uids)
        return View(self.node, state, {uid: pod for uid, pod in self.pods.items() if uid not in uids}, free)
