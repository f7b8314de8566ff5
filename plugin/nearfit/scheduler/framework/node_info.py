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
    """The node state from the node's annotation."""
    state_error: str = ""
    """Why the node has no usable state."""
    published: float = 0
    whole_gpus: int = 0
    """The kubelet's count of whole GPUs, whichever plugin advertises them."""
    labels: Mapping[str, str] = field(default_factory=dict)
    taints: tuple[Taint, ...] = ()
    other_resources: tuple[tuple[str, int], ...] = ()


class Free(NamedTuple):
    """The free amounts of the resources that kube-scheduler counts."""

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
class NodeInfo:
    node: Node
    state: NodeState
    pods: Mapping[PodUid, Pod]
    free: Free

    @classmethod
    def of(cls, node: Node, pods: Iterable[Pod]) -> "NodeInfo":
        """The node's own allocations stand. Pods that it has yet to place are added in this order."""
        known = {pod.uid: pod for pod in pods}
        free = Free(node.cpu, node.memory, node.whole_gpus, node.most_pods).after(known.values())
        return cls(node, node.state or NodeState(), known, free).with_pending_pods()

    def with_pending_pods(self) -> "NodeInfo":
        """Places the bound pods that have no allocation yet, because they come before any new pod."""
        info = self
        for pod in self.pods.values() if self.node.state else ():
            if pod.limits and pod.uid not in info.state.of(SLICES):
                try:
                    outcome = info.fit(pod, pod.request())
                except InvalidRequest:
                    continue
                state = info.state_with(pod, outcome if isinstance(outcome, Allocation) else None)
                info = info if state is info.state else replace(info, state=state)
        return info

    @property
    def other_resources_free(self) -> dict[str, int]:
        """The free amount of each other resource that the node lists."""
        free = dict(self.node.other_resources)
        for name, size in (pair for pod in self.pods.values() for pair in pod.other_resources):
            if name in free:
                free[name] -= size
        return free

    @property
    def model(self) -> str:
        return next((gpu.name for gpu in self.state.machine.gpus), "")

    @property
    def terminating_pods(self) -> set[PodUid]:
        """The pods that are terminating, or that have been deleted but still have an allocation."""
        held = {*self.state.of(SLICES), *self.state.of(WHOLE_GPUS)}
        return {pod.uid for pod in self.pods.values() if pod.terminating} | (held - self.pods.keys())

    def whole_gpus_for(self, pod: Pod) -> tuple[GpuUuid, ...]:
        """The whole GPUs that the pod has, or that the kubelet is likely to give it."""
        state, count = self.state, pod.whole_gpus
        if held := state.of(WHOLE_GPUS).get(pod.uid):
            return held.whole_gpus
        pool = (gpu for gpu in state.machine.gpus if count and gpu.pool is Pool.WHOLE and not gpu.unavailable)
        free = [gpu.uuid for gpu in pool if gpu.uuid not in state.held_whole]
        return best_set(state.machine.links, least_linked_first(state.machine.links, free), count)

    def fit(self, pod: Pod, request: PodRequest | None) -> Allocation | Refusal | None:
        """Applies the node's own fit rule. Returns None for a pod that requests none of our resources."""
        if request is None:
            return None
        if self.node.state is None:
            return Refusal(self.node.state_error)
        return place(
            self.state, replace(request, whole_gpus=self.whole_gpus_for(pod)) if pod.whole_gpus else request
        )

    def state_with(self, pod: Pod, allocation: Allocation | None) -> NodeState:
        state = self.state.with_allocation(allocation) if allocation else self.state
        if pod.whole_gpus and pod.uid not in state.of(WHOLE_GPUS) and (gpus := self.whole_gpus_for(pod)):
            state = state.with_allocation(
                Allocation(pod.uid, (DeviceShare.of_whole("", gpus),), source=WHOLE_GPUS)
            )
        return state

    def plus(self, pod: Pod, allocation: Allocation | None) -> "NodeInfo":
        """Adds the pod without checking that its allocation fits."""
        return NodeInfo(
            self.node, self.state_with(pod, allocation), {**self.pods, pod.uid: pod}, self.free.after([pod])
        )

    def minus(self, uids: Collection[PodUid]) -> "NodeInfo":
        free = self.free.after((self.pods[uid] for uid in uids if uid in self.pods), -1)
        state = self.state.without(uids)
        return NodeInfo(
            self.node, state, {uid: pod for uid, pod in self.pods.items() if uid not in uids}, free
        )
