"""Which sound GPUs must take no new grant, because someone else may be using them."""

from dataclasses import replace

from nearfit.model import names
from nearfit.model.machine import Gpu, Machine, Pool
from nearfit.model.state import NodeState
from nearfit.node.frontends.deviceplugin.conflicts import Conflict
from nearfit.node.manager.pod_snapshot import PodSnapshot


def cordon(
    machine: Machine, state: NodeState, snapshot: PodSnapshot | None, conflict: Conflict | None
) -> Machine:
    foreign = list(snapshot.foreign_ids()) if snapshot else []

    def reason(gpu: Gpu) -> str:
        if conflict and gpu.uuid in conflict.gpus:
            return f"another GPU plugin, {conflict.name}, sells it; remove one of the two"
        if state.unaccounted:
            return f"pod {min(state.unaccounted)} may be using it, and every record of its grant was lost"
        if gpu.pool is Pool.WHOLE and gpu.uuid in state.sliced:
            return "it is offered whole once its remaining slices end"
        if gpu.pool is Pool.SLICES and gpu.uuid in state.held_whole:
            return "it is sliced once the pod that holds it whole ends"
        for pod, resource, id_ in foreign:
            # GKE's plugin names a GPU by its device node.
            is_this = gpu.uuid in id_ or id_.partition("/")[0] == f"nvidia{gpu.minor}"
            if is_this and (resource, id_) != (names.WHOLE_GPU, gpu.uuid):
                return f"pod {pod} holds it through another plugin's {resource}"
        return ""

    gpus = tuple(replace(gpu, cordoned=why) if (why := reason(gpu)) else gpu for gpu in machine.gpus)
    return machine if gpus == machine.gpus else replace(machine, gpus=gpus)
