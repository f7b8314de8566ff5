"""Which sound GPUs must take no new grant, because someone else may be using them."""

from dataclasses import replace

from nearfit.model import names
from nearfit.model.machine import Gpu, Machine, Pool
from nearfit.model.state import Books
from nearfit.node.frontends.deviceplugin.conflicts import Rival
from nearfit.node.manager.pod_snapshot import Sighting


def withhold(machine: Machine, books: Books, sighting: Sighting | None, rival: Rival | None) -> Machine:
    foreign = list(sighting.foreign_ids()) if sighting else []

    def reason(gpu: Gpu) -> str:
        if rival and gpu.uuid in rival.gpus:
            return f"another GPU plugin, {rival.name}, sells it; remove one of the two"
        if books.unaccounted:
            return f"pod {min(books.unaccounted)} may be using it, and every record of its grant was lost"
        if gpu.pool is Pool.WHOLE and gpu.uuid in books.sliced:
            return "it is offered whole once its remaining slices end"
        if gpu.pool is Pool.SLICES and gpu.uuid in books.held_whole:
            return "it is sliced once the pod that holds it whole ends"
        for pod, resource, id_ in foreign:
            # GKE's plugin names a GPU by its device node.
            is_this = gpu.uuid in id_ or id_.partition("/")[0] == f"nvidia{gpu.minor}"
            if is_this and (resource, id_) != (names.WHOLE_GPU, gpu.uuid):
                return f"pod {pod} holds it through another plugin's {resource}"
        return ""

    gpus = tuple(replace(gpu, withheld=why) if (why := reason(gpu)) else gpu for gpu in machine.gpus)
    return machine if gpus == machine.gpus else replace(machine, gpus=gpus)
