"""Why a healthy GPU must take no new allocation: someone else may be using it."""

from collections.abc import Iterable

from nearfit.model import names
from nearfit.model.machine import Gpu, Pool
from nearfit.model.state import NodeState
from nearfit.model.units import PodUid
from nearfit.node.frontends.deviceplugin.conflicts import CONFLICT, Conflict


def cordon_reason(
    gpu: Gpu, state: NodeState, conflict: Conflict | None, foreign_ids: Iterable[tuple[PodUid, str, str]]
) -> str:
    if conflict and gpu.uuid in conflict.gpus:
        return f"{CONFLICT}, {conflict.name}, advertises it; remove one of the two"
    if state.unaccounted:
        return f"pod {min(state.unaccounted)} may be using it, and every record of its allocation was lost"
    if gpu.pool is Pool.WHOLE and gpu.uuid in state.sliced:
        return "it is offered whole once its remaining slices end"
    if gpu.pool is Pool.SLICES and gpu.uuid in state.held_whole:
        return "it is sliced once the pod that holds it whole ends"
    for pod, resource, id_ in foreign_ids:
        # GKE's plugin names a GPU by its device node.
        is_this = gpu.uuid in id_ or id_.partition("/")[0] == f"nvidia{gpu.minor}"
        if is_this and (resource, id_) != (names.WHOLE_GPU, gpu.uuid):
            return f"pod {pod} holds it through another plugin's {resource}"
    return ""
