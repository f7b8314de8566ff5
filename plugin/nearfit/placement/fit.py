"""The one fit rule: whether a pod fits a node, and where."""

from dataclasses import dataclass, replace

from nearfit.model.request import PodRequest
from nearfit.model.state import Allocation, NodeState
from nearfit.placement.search import Finding, find_allocation
from nearfit.placement.shortfall import shortfall


@dataclass(frozen=True, slots=True)
class Refusal:
    reason: str
    forever: bool = False
    """It would not fit even if the node were empty and every GPU well."""

    def explain(self) -> str:
        if self.forever:
            return f"can never fit on this node: {self.reason}. Change the pod, or run it on another node."
        return f"waiting for room: {self.reason}."


def place(state: NodeState, request: PodRequest) -> Allocation | Refusal:
    """All of the pod or nothing. A pod that has a grant gets the same one again."""
    if request.pod in state.pods:
        return state.pods[request.pod]
    if state.unaccounted:
        return Refusal(
            f"every record of what pod {min(state.unaccounted)} holds was lost, so nothing is known to be "
            "free until it ends or restarts"
        )
    if nodes := state.qrm_nodes(request.pod):
        # What it holds through QRM is its own to use.
        state = replace(state, qrm={pod: entries for pod, entries in state.qrm.items() if pod != request.pod})
        request = replace(request, fixed_nodes=nodes, fixed_by="QRM")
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
