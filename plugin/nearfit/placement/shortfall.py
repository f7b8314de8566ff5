"""Why a pod does not fit, in numbers."""

from dataclasses import replace

from nearfit.model import names
from nearfit.model.errors import quote
from nearfit.model.machine import Gpu, Pool
from nearfit.model.request import Ask, Demand, NumaPolicy
from nearfit.model.state import Books
from nearfit.model.units import WHOLE_PERCENT, in_gib, join_ids
from nearfit.placement.host_memory import worth_taking
from nearfit.placement.search import find_grant, has_room, usable_gpus


def shortfall(books: Books, demand: Demand) -> str:
    """For a demand that `find_grant` has turned down."""
    gpus = usable_gpus(books, demand)
    for ask in demand.slices:
        if reason := _too_few_gpus(books, demand, ask, gpus) or _no_room(books, ask, gpus):
            return f"container {quote(ask.container)} {reason}"
    gpus_alone = replace(
        demand, asks=tuple(replace(ask, host_memory=0) for ask in demand.slices), fixed_nodes=frozenset()
    )
    alone = find_grant(books, gpus_alone)
    if alone.grant is None:
        wanted = " + ".join(
            f"{in_gib(ask.gpu_memory)} GiB" + (f" at {ask.percent}%" if ask.percent else "")
            for ask in demand.slices
            for _ in range(ask.gpus)
        )
        free = ", ".join(
            f"{in_gib(_free_memory(books, gpu))} GiB at {_free_percent(books, gpu)}%" for gpu in gpus
        )
        verdict = "no way was found to fit them" if alone.gave_up else "not"
        return f"its slices fit one by one but {verdict} together: they need {wanted}; the GPUs have {free}"
    return _no_host_memory(books, demand, gpus)


def _free_memory(books: Books, gpu: Gpu) -> int:
    load = books.load(gpu.uuid)
    return 0 if load.exclusive else max(0, gpu.allocatable - load.memory)


def _free_percent(books: Books, gpu: Gpu) -> int:
    return max(0, WHOLE_PERCENT - books.load(gpu.uuid).percent)


def _too_few_gpus(books: Books, demand: Demand, ask: Ask, gpus: list[Gpu]) -> str:
    if len(gpus) >= ask.gpus:
        return ""
    pool = [gpu for gpu in books.machine.gpus if gpu.pool is Pool.SLICES]
    allowed = [gpu for gpu in pool if demand.wishes.allows(gpu.uuid)]
    reason = f"needs {ask.gpus} GPU{'s' if ask.gpus > 1 else ''}; the node slices {len(pool)}"
    if len(allowed) < len(pool):
        reason += f", of which {names.GPU_UUID} allows {len(allowed)}"
    return reason + _out_of_use(allowed)


def _out_of_use(gpus: list[Gpu]) -> str:
    out = [gpu for gpu in gpus if gpu.unavailable]
    more = f", and {len(out) - 1} more" if len(out) > 1 else ""
    return f" (GPU {out[0].index} is out of use: {out[0].unavailable}{more})" if out else ""


def _in_use_unbooked(books: Books, gpus: list[Gpu]) -> str:
    gpu = max(gpus, key=lambda gpu: books.unbooked.get(gpu.uuid, 0))
    size = books.unbooked.get(gpu.uuid)
    return f" (GPU {gpu.index} has {in_gib(size)} GiB in use beyond its allocations)" if size else ""


def _no_room(books: Books, ask: Ask, gpus: list[Gpu]) -> str:
    fitting = sum(has_room(books, gpu, ask) for gpu in gpus)
    if fitting >= ask.gpus:
        return ""
    where = "one GPU" if ask.gpus == 1 else f"each of {ask.gpus} GPUs"
    best = "the best has" if ask.gpus == 1 else f"the best {ask.gpus} have"
    roomy = [gpu for gpu in gpus if _free_memory(books, gpu) >= ask.gpu_memory]
    size = in_gib(ask.gpu_memory)
    if len(roomy) < ask.gpus:
        free = sorted((_free_memory(books, gpu) for gpu in gpus), reverse=True)[: ask.gpus]
        reason = f"needs {size} GiB on {where}; {best} {', '.join(map(in_gib, free))}"
        reason += _in_use_unbooked(books, gpus)
    elif ask.percent == WHOLE_PERCENT:
        reason = (
            f"needs {where} to itself, with {size} GiB; {fitting} of {len(gpus)} are unshared and that large"
        )
    else:
        shares = sorted((_free_percent(books, gpu) for gpu in roomy), reverse=True)[: ask.gpus]
        reason = (
            f"needs {ask.percent}% of {where} with {size} GiB free; {best} {'%, '.join(map(str, shares))}%"
        )
    return reason + _out_of_use([gpu for gpu in books.machine.gpus if gpu.pool is Pool.SLICES])


def _no_host_memory(books: Books, demand: Demand, gpus: list[Gpu]) -> str:
    free, home = books.numa_free, books.machine.home
    needs = f"needs {in_gib(demand.host_memory)} GiB of host memory"
    relax = f". The annotation {names.NUMA_POLICY}: preferred would let it use other nodes"
    if demand.fixed_nodes:
        pinned = f"{demand.fixed_by} pinned it to NUMA node {join_ids(demand.fixed_nodes)}"
        there = sum(free.get(node, 0) for node in demand.fixed_nodes)
        if there < demand.host_memory:
            return f"{needs}, and {pinned}, which has {in_gib(there)}"
        return f"{pinned}, where no GPU has room for it{relax}"
    total = sum(worth_taking(books).values())
    if demand.wishes.numa_policy is NumaPolicy.PREFERRED:
        return f"{needs}; all NUMA nodes together have {in_gib(total)}"
    relax = relax if total >= demand.host_memory else ""
    if not demand.slices and not demand.whole_gpus:
        return f"{needs} on one NUMA node; the best has {in_gib(max(free.values(), default=0))}{relax}"
    roomy = [gpu.uuid for gpu in gpus if any(has_room(books, gpu, ask) for ask in demand.slices)]
    homes = {home.get(uuid) for uuid in (*roomy, *demand.whole_gpus)}
    near = sorted(node for node in (free if None in homes else homes) if node is not None)
    if len(demand.whole_gpus) + sum(ask.gpus for ask in demand.slices) == 1 and None not in homes:
        best = max(free[node] for node in near)
        return f"{needs} on the NUMA node of a GPU with room; the best has {in_gib(best)}{relax}"
    have = ", ".join(f"node {node} has {in_gib(free[node])}" for node in near)
    return f"{needs} on the NUMA nodes of its GPUs, each with at least half its share; {have}{relax}"
