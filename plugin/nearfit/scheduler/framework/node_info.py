"""A node with everything that is, or is about to be, on it."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from nearfit.model import names
from nearfit.model.allocation import SLICES, WHOLE_GPUS, Allocation, DeviceShare
from nearfit.model.machine import Pool
from nearfit.model.request import InvalidRequest, PodRequest
from nearfit.model.state import NodeState
from nearfit.model.units import GIB, WHOLE_PERCENT, GpuUuid, PodUid
from nearfit.placement.fit import Refusal, place
from nearfit.placement.whole import choose_whole
from nearfit.scheduler.framework.affinity import Taint
from nearfit.scheduler.framework.pods import Pod

SLICE_RESOURCES = (names.GPU_MEMORY, names.GPU_PERCENT, names.GPU_COUNT)
GPU_RESOURCES = (*SLICE_RESOURCES, names.WHOLE_GPU)
"""kube-scheduler leaves these to us, because a node's status does not show that one can become another."""
LOST_RECORD = "the node has lost its record of a running pod's allocation"
_PLENTY = 1 << 30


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
    unserved: tuple[str, ...] = ()
    """The GPU resources for which, going by the node's status, the kubelet has no running nearfit plugin."""

    @property
    def has_one_pool(self) -> bool:
        return self.state is not None and any(gpu.pool is Pool.AUTO for gpu in self.state.machine.gpus)


class Free(NamedTuple):
    """The free amounts, going by the node's status."""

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
            if pod.limits and not info.has_placed(pod):
                try:
                    request = pod.request()
                except InvalidRequest:
                    request = None
                outcome = info.fit(pod, request)
                state = info.state_with(pod, outcome if isinstance(outcome, Allocation) else None)
                info = info if state is info.state else replace(info, state=state)
        return info

    def has_placed(self, pod: Pod) -> bool:
        """Whether the state holds all that the pod needs from it."""
        if pod.uid not in self.state.of(SLICES) and pod.needs_node_state:
            return False
        count = pod.whole_gpus
        return not count or len(self._held_whole(pod)) >= count

    def allocation_of(self, pod: Pod) -> Allocation | None:
        return _joined(pod.uid, self.state.of(SLICES).get(pod.uid), self._held_whole(pod))

    @property
    def waiting_pods(self) -> list[Pod]:
        """The pods that wait on the node for room. The kubelet has given them device IDs all the same."""
        placed = self.state.of(SLICES)
        return [pod for uid, pod in self.pods.items() if uid not in placed and pod.needs_node_state]

    @property
    def idle_gpus(self) -> int:
        return 0 if self.state.unaccounted else len(self.state.idle_gpus())

    def free_ids(self) -> dict[str, int]:
        """How many more IDs of each GPU resource the kubelet can give out. With too few, it fails a pod.

        A slice that fits has enough unless pods wait, so the IDs are counted only then.
        """
        state, free = self.state, dict.fromkeys(SLICE_RESOURCES, _PLENTY)
        has_one_pool = self.node.has_one_pool
        whole = self.idle_gpus if has_one_pool else self.free.whole
        if waiting := self.waiting_pods:
            gpus = [gpu for gpu in state.machine.gpus if gpu.can_be_sliced and not gpu.unavailable]
            gib = [max(0, gpu.allocatable - state.load(gpu.uuid).memory) // GIB for gpu in gpus]
            percent = sum(max(0, WHOLE_PERCENT - state.load(gpu.uuid).percent) for gpu in gpus)
            largest = max([1, *(gpu.allocatable // GIB for gpu in gpus)])
            for name in SLICE_RESOURCES:
                room, each = (percent, WHOLE_PERCENT) if name == names.GPU_PERCENT else (sum(gib), largest)
                held = sum(pod.total(name) for pod in waiting)
                free[name] = room - held
                if has_one_pool and held:
                    # A GPU that is given whole takes its IDs from slices that the kubelet has yet to admit.
                    whole = min(whole, max(0, free[name]) // each)
        free[names.WHOLE_GPU] = whole
        for name in self.node.unserved:
            free[name] = 0
        return free

    def still_holds(self, pod: Pod) -> bool:
        """Whether the kubelet would admit a reserved pod, which this node already counts."""
        if pod.needs_node_state and pod.uid not in self.state.of(SLICES):
            return False
        if not (needs := needed_ids(pod)):
            return True
        free = self.minus([pod.uid]).free_ids()
        has_gpus = self.has_placed(pod) or not self.node.has_one_pool
        return has_gpus and all(free[name] >= need for name, need in needs.items())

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

    def _held_whole(self, pod: Pod) -> tuple[GpuUuid, ...]:
        held = self.state.of(WHOLE_GPUS).get(pod.uid)
        return tuple(dict.fromkeys(held.whole_gpus)) if held else ()

    def _whole_choices(self, pod: Pod, request: PodRequest | None) -> Iterator[tuple[GpuUuid, ...]]:
        """Yields the whole GPUs that the pod has or could get, best first. There may be too few."""
        machine, held, idle = self.state.machine, self._held_whole(pod), self.state.idle_gpus()
        if (count := pod.whole_gpus - len(held)) <= 0:
            yield held
            return
        plan = request.options.plan if request else None
        planned = [uuid for uuid in idle if uuid in plan.gpus.get(names.WHOLE_GPU, ())] if plan else []
        if len(planned) == count:
            yield *held, *planned
        yield *held, *choose_whole(machine, idle, count)
        # A node with one pool follows the plan, so the pod can have the GPUs that have host memory near them.
        if request and request.host_memory and self.node.has_one_pool:
            for node in machine.node:
                if len(near := [uuid for uuid in idle if machine.local_node[uuid] == node]) >= count:
                    yield *held, *choose_whole(machine, near, count)
        # The pod's slices may need the very GPUs that were chosen so far.
        if request and request.slices and self.node.has_one_pool:
            sliced = place(self.state, request)
            rest = (
                [uuid for uuid in idle if uuid not in sliced.loads] if isinstance(sliced, Allocation) else []
            )
            if len(rest) >= count:
                yield *held, *choose_whole(machine, rest, count)

    def fit(self, pod: Pod, request: PodRequest | None) -> Allocation | Refusal | None:
        """Applies the node's own fit rule. Returns None if there is nothing to choose.

        The allocation includes the pod's whole GPUs, as the share of a container named `nvidia.com/gpu`.
        """
        if request is None:
            return None
        if self.node.state is None:
            return Refusal(self.node.state_error) if pod.needs_node_state else None
        if not (count := pod.whole_gpus):
            return place(self.state, request)
        refusals = []
        for gpus in self._whole_choices(pod, request):
            if len(gpus) < count and self.node.has_one_pool:
                return Refusal(self.too_few_whole(count))
            if not pod.needs_node_state:
                return _joined(pod.uid, None, gpus)
            outcome = place(_with_whole(self.state, pod.uid, gpus), replace(request, whole_gpus=gpus))
            if isinstance(outcome, Allocation):
                return _joined(pod.uid, outcome, gpus)
            refusals.append(outcome)
        return refusals[0]

    def too_few_whole(self, count: int) -> str:
        state, needs = self.state, f"needs {count} of {names.WHOLE_GPU}"
        if not self.node.has_one_pool:
            return f"{needs}; the node has {max(0, self.free.whole)}"
        if state.unaccounted:
            return LOST_RECORD
        gpus = [gpu for gpu in state.machine.gpus if gpu.can_be_whole]
        others = {
            "sliced": sum(gpu.uuid in state.sliced for gpu in gpus),
            "held whole": sum(gpu.uuid in state.held_whole for gpu in gpus),
            "out of use": sum(bool(gpu.unavailable) for gpu in gpus),
        }
        return f"{needs}; the node has {self.idle_gpus} idle" + "".join(
            f", {number} {word}" for word, number in others.items() if number
        )

    def state_with(self, pod: Pod, allocation: Allocation | None) -> NodeState:
        """A pod whose slices do not fit, or that finds too few idle GPUs, still takes those that are idle."""
        state, gpus = self.state, allocation.whole_gpus if allocation else ()
        if allocation and pod.needs_node_state:
            sliced = tuple(share for share in allocation.devices if not share.whole)
            state = state.with_allocation(replace(allocation, devices=sliced) if gpus else allocation)
        if not gpus and pod.whole_gpus:
            gpus = next(self._whole_choices(pod, None))
        return state if len(gpus) <= len(self._held_whole(pod)) else _with_whole(state, pod.uid, gpus)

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


def needed_ids(pod: Pod) -> dict[str, int]:
    """How many IDs of each GPU resource the kubelet must have for the pod."""
    return {name: need for name in GPU_RESOURCES if (need := pod.total(name))} if pod.limits else {}


def _with_whole(state: NodeState, uid: PodUid, gpus: tuple[GpuUuid, ...]) -> NodeState:
    if not gpus:
        return state
    return state.with_allocation(Allocation(uid, (DeviceShare.of_whole("", gpus),), source=WHOLE_GPUS))


def _joined(uid: PodUid, slices: Allocation | None, gpus: tuple[GpuUuid, ...]) -> Allocation | None:
    if not gpus:
        return slices
    whole = DeviceShare.of_whole(names.WHOLE_GPU, gpus)
    return replace(slices, devices=(*slices.devices, whole)) if slices else Allocation(uid, (whole,))
