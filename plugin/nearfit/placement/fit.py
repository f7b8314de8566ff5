"""The one fit rule: whether a pod fits a node, and where."""

from dataclasses import dataclass, replace

from nearfit.model.allocation import Allocation, Load
from nearfit.model.request import PodRequest
from nearfit.model.state import NodeState
from nearfit.model.units import WHOLE_PERCENT, in_gib
from nearfit.placement.search import Finding, find_allocation
from nearfit.placement.shortfall import shortfall


@dataclass(frozen=True, slots=True)
class Refusal:
    reason: str
    forever: bool = False
    """The pod would not fit even if the node were empty and every GPU healthy."""

    def explain(self) -> str:
        if self.forever:
            return f"can never fit on this node: {self.reason}. Change the pod, or run it on another node."
        return f"waiting for room: {self.reason}."


def place(state: NodeState, request: PodRequest) -> Allocation | Refusal:
    """Places all of the pod or nothing. A pod that has an allocation gets the same one again."""
    if existing := state.of(request.source).get(request.pod):
        return existing
    if state.unaccounted:
        return _unaccounted(state)
    if bound := next((other for other in state.of_pod(request.pod) if other.numa), None):
        # The memory that the pod holds through another API is its own to use, and fixes its NUMA nodes.
        state = state.without([request.pod], bound.source)
        request = replace(request, fixed_nodes=frozenset(bound.numa), fixed_by=bound.source)
    if request.options.plan:
        if allocation := find_allocation(state, request).allocation:
            return allocation
        request = replace(request, options=replace(request.options, plan=None))
    if allocation := find_allocation(state, request).allocation:
        return allocation
    if request.slices and not state.machine.complete:
        return Refusal(f"{shortfall(state, request)}; NVML has not described every GPU")
    empty = NodeState(state.machine.assume_healthy())
    if find_allocation(empty, request) == Finding(None, gave_up=False):
        return Refusal(shortfall(empty, request), forever=True)
    return Refusal(shortfall(state, request))


def _unaccounted(state: NodeState) -> Refusal:
    return Refusal(
        f"every record of what pod {min(state.unaccounted)} holds was lost, so nothing is known to be "
        "free until it ends or restarts"
    )


def check_room(state: NodeState, allocation: Allocation) -> Refusal | None:
    """For a choice that was made elsewhere. What its owner holds already may stay, even if overcommitted."""
    pod = allocation.pod
    held = state.of(allocation.source).get(pod) or Allocation(pod)
    grown = {node: size for node, size in allocation.numa.items() if size > held.numa.get(node, 0)}
    devices = () if allocation.devices == held.devices else allocation.devices
    claimed = (
        allocation.numa.keys() - (held.numa if held.exclusive_numa else ())
        if allocation.exclusive_numa
        else set()
    )
    if not (grown or devices or claimed):
        return None
    if state.unaccounted:
        return _unaccounted(state)
    others = state.without([pod], allocation.source)
    for uuid in (uuid for share in devices for uuid in share.gpus):
        gpu = state.machine.gpu.get(uuid)
        if gpu is None or gpu.unavailable:
            return Refusal(
                f"GPU {uuid} is out of use: {gpu.unavailable if gpu else 'the node does not have it'}"
            )
        if not gpu.can_be_sliced:
            return Refusal(f"GPU {gpu.index} is for the kubelet to give out whole")
        load = allocation.loads.get(uuid) or Load.of_slice(gpu.allocatable, WHOLE_PERCENT)
        if not others.load(uuid).plus(load).within(gpu.allocatable):
            return Refusal(f"GPU {gpu.index} has no room for {in_gib(load.memory)} GiB at {load.percent}%")
    if shared := claimed & {node for other, pin in others.numa_pins.items() if other != pod for node in pin}:
        return Refusal(
            f"NUMA node {min(shared)} cannot be had exclusively, because another pod has memory on it"
        )
    for node, size in grown.items():
        if size > (room := others.numa_free.get(node, 0) + others.numa_pins.get(pod, {}).get(node, 0)):
            return Refusal(f"NUMA node {node} has {in_gib(room)} GiB free, and {in_gib(size)} is needed")
    return None
