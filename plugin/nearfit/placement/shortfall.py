"""Why a pod does not fit, in numbers."""

from dataclasses import replace

from nearfit.model import names
from nearfit.model.errors import quote
from nearfit.model.machine import Gpu
from nearfit.model.request import ContainerRequest, NumaPolicy, PodRequest
from nearfit.model.state import NodeState
from nearfit.model.units import WHOLE_PERCENT, in_gib, join_ids
from nearfit.placement.host_memory import usable_free_memory
from nearfit.placement.search import find_allocation, has_room, usable_gpus


def shortfall(state: NodeState, request: PodRequest) -> str:
    """Explains a request that `find_allocation` has refused."""
    gpus = usable_gpus(state, request)
    for wanted in request.slices:
        if reason := _too_few_gpus(state, request, wanted, gpus) or _no_room(state, wanted, gpus):
            return f"container {quote(wanted.container)} {reason}"
    gpus_alone = replace(
        request,
        containers=tuple(replace(wanted, host_memory=0) for wanted in request.slices),
        fixed_nodes=frozenset(),
    )
    alone = find_allocation(state, gpus_alone)
    if alone.allocation is None:
        sizes = " + ".join(_size(wanted) for wanted in request.slices for _ in range(wanted.gpus))
        free = ", ".join(
            f"{in_gib(_free_memory(state, gpu))} GiB at {_free_percent(state, gpu)}%" for gpu in gpus
        )
        verdict = "no way was found to fit them" if alone.gave_up else "not"
        return f"its slices fit one by one but {verdict} together: they need {sizes}; the GPUs have {free}"
    return _no_host_memory(state, request, gpus)


def _size(wanted: ContainerRequest) -> str:
    if not wanted.gpu_memory:
        return f"{wanted.percent}% of a GPU"
    return f"{in_gib(wanted.gpu_memory)} GiB" + (f" at {wanted.percent}%" if wanted.percent else "")


def _free_memory(state: NodeState, gpu: Gpu) -> int:
    load = state.load(gpu.uuid)
    return 0 if load.exclusive else max(0, gpu.allocatable - load.memory)


def _free_percent(state: NodeState, gpu: Gpu) -> int:
    return max(0, WHOLE_PERCENT - state.load(gpu.uuid).percent)


def _too_few_gpus(state: NodeState, request: PodRequest, wanted: ContainerRequest, gpus: list[Gpu]) -> str:
    if len(gpus) >= wanted.gpus:
        return ""
    pool = [gpu for gpu in state.machine.gpus if gpu.can_be_sliced]
    allowed = [gpu for gpu in pool if request.options.allows(gpu.uuid)]
    reason = f"needs {wanted.gpus} GPU{'s' if wanted.gpus > 1 else ''}; the node slices {len(pool)}"
    if len(allowed) < len(pool):
        reason += f", of which {names.GPU_UUID} allows {len(allowed)}"
    return reason + _out_of_use(allowed)


def _out_of_use(gpus: list[Gpu]) -> str:
    out = [gpu for gpu in gpus if gpu.unavailable]
    more = f", and {len(out) - 1} more" if len(out) > 1 else ""
    return f" (GPU {out[0].index} is out of use: {out[0].unavailable}{more})" if out else ""


def _in_use_unallocated(state: NodeState, gpus: list[Gpu]) -> str:
    gpu = max(gpus, key=lambda gpu: state.unallocated_use.get(gpu.uuid, 0))
    size = state.unallocated_use.get(gpu.uuid)
    return f" (GPU {gpu.index} has {in_gib(size)} GiB in use beyond its allocations)" if size else ""


def _no_room(state: NodeState, wanted: ContainerRequest, gpus: list[Gpu]) -> str:
    fitting = sum(has_room(state, gpu, wanted) for gpu in gpus)
    if fitting >= wanted.gpus:
        return ""
    where = "one GPU" if wanted.gpus == 1 else f"each of {wanted.gpus} GPUs"
    best = "the best has" if wanted.gpus == 1 else f"the best {wanted.gpus} have"
    roomy = [gpu for gpu in gpus if _free_memory(state, gpu) >= wanted.gpu_memory]
    size = in_gib(wanted.gpu_memory)
    if not wanted.gpu_memory:
        shares = sorted((_free_share(state, gpu) for gpu in gpus), reverse=True)[: wanted.gpus]
        reason = (
            f"needs {wanted.percent}% of the compute and memory of {where}; "
            f"{best} {'%, '.join(map(str, shares))}%{_in_use_unallocated(state, gpus)}"
        )
    elif len(roomy) < wanted.gpus:
        free = sorted((_free_memory(state, gpu) for gpu in gpus), reverse=True)[: wanted.gpus]
        reason = f"needs {size} GiB on {where}; {best} {', '.join(map(in_gib, free))}"
        reason += _in_use_unallocated(state, gpus)
    elif wanted.percent == WHOLE_PERCENT:
        reason = (
            f"needs {where} to itself, with {size} GiB; {fitting} of {len(gpus)} are unshared and that large"
        )
    else:
        shares = sorted((_free_percent(state, gpu) for gpu in roomy), reverse=True)[: wanted.gpus]
        reason = (
            f"needs {wanted.percent}% of {where} with {size} GiB free; {best} {'%, '.join(map(str, shares))}%"
        )
    reason += _taken_whole(state, gpus)
    return reason + _out_of_use([gpu for gpu in state.machine.gpus if gpu.can_be_sliced])


def _free_share(state: NodeState, gpu: Gpu) -> int:
    """The largest percent that fits the GPU if it is requested alone."""
    sizes = (ContainerRequest("", 1, percent=percent) for percent in range(WHOLE_PERCENT, 0, -1))
    return next((wanted.percent for wanted in sizes if has_room(state, gpu, wanted)), 0)


def _taken_whole(state: NodeState, gpus: list[Gpu]) -> str:
    held = [gpu.index for gpu in gpus if gpu.uuid in state.held_whole]
    notes = [f"GPU {join_ids(held)} is held as {names.WHOLE_GPU}"] if held else []
    if promised := next((gpu for gpu in gpus if gpu.uuid in state.promised and gpu.index not in held), None):
        to = f"pod {pod}" if (pod := state.promised[promised.uuid]) else "a pod that it is admitting"
        notes.append(f"the kubelet has given GPU {promised.index} whole to {to}")
    return f" ({'; '.join(notes)})" if notes else ""


def _no_host_memory(state: NodeState, request: PodRequest, gpus: list[Gpu]) -> str:
    free, local_node = state.numa_free, state.machine.local_node
    needs = f"needs {in_gib(request.host_memory)} GiB of host memory"
    relax = f". The annotation {names.NUMA_POLICY}: preferred would let it use other nodes"
    if request.fixed_nodes:
        pinned = f"{request.fixed_by} pinned it to NUMA node {join_ids(request.fixed_nodes)}"
        there = sum(free.get(node, 0) for node in request.fixed_nodes)
        if there < request.host_memory:
            return f"{needs}, and {pinned}, which has {in_gib(there)}"
        return f"{pinned}, where no GPU has room for it{relax}"
    total = sum(usable_free_memory(state).values())
    if request.options.numa_policy is NumaPolicy.PREFERRED:
        return f"{needs}; all NUMA nodes together have {in_gib(total)}"
    relax = relax if total >= request.host_memory else ""
    if not request.slices and not request.whole_gpus:
        return f"{needs} on one NUMA node; the best has {in_gib(max(free.values(), default=0))}{relax}"
    roomy = [gpu.uuid for gpu in gpus if any(has_room(state, gpu, wanted) for wanted in request.slices)]
    local_nodes = {local_node.get(uuid) for uuid in (*roomy, *request.whole_gpus)}
    near = sorted(node for node in (free if None in local_nodes else local_nodes) if node is not None)
    if (
        len(request.whole_gpus) + sum(wanted.gpus for wanted in request.slices) == 1
        and None not in local_nodes
    ):
        best = max(free[node] for node in near)
        return f"{needs} on the NUMA node of a GPU with room; the best has {in_gib(best)}{relax}"
    have = ", ".join(f"node {node} has {in_gib(free[node])}" for node in near)
    return f"{needs} on the NUMA nodes of its GPUs, each with at least half its share; {have}{relax}"
