"""Reads a trace in openb's columns as nodes and pods. A thousandth of a GPU is 1 GiB of a 1,000 GiB GPU.

As with the default settings, the GPUs are in one pool, and a pod that wants all of its GPUs takes them whole.
"""

import functools
from collections.abc import Iterable, Iterator
from pathlib import Path

from nearfit.model import names
from nearfit.model.errors import NearfitError, quote
from nearfit.model.machine import Gpu, Machine, Pool
from nearfit.model.state import NodeState
from nearfit.model.units import GIB, MIB, GpuUuid, PodUid
from nearfit.scheduler.framework.node_info import Node
from nearfit.scheduler.framework.pods import Pod
from nearfit.simulation.csv_reader import Row, read_rows

MILLI = 1000
MOST_NODES, MOST_PODS, MOST_GPUS = 100_000, 1_000_000, 64
_LARGEST_AMOUNT = 10**12
_CONTAINER = "main"


def read_nodes(path: Path) -> list[Node]:
    rows = read_rows(path, ("cpu_milli", "sn", "memory_mib", "gpu"), ("model",))
    nodes = [
        Node(
            name,
            *_cpu_and_memory(row),
            MOST_PODS,
            _empty(row.number("gpu", MOST_GPUS), row.cells.get("model", "").casefold()),
        )
        for name, row in _named(rows, "sn", MOST_NODES)
    ]
    if not capacity(nodes):
        raise NearfitError(f"{quote(str(path))} has no node with a GPU. Add one.")
    return nodes


def read_pods(path: Path) -> list[Pod]:
    rows = read_rows(path, ("cpu_milli", "name", "memory_mib", "num_gpu"), ("gpu_milli", "gpu_spec"))
    if not (pods := [_pod(name, row) for name, row in _named(rows, "name", MOST_PODS)]):
        raise NearfitError(f"{quote(str(path))} has no pod. Add a row for each.")
    return pods


def capacity(nodes: Iterable[Node]) -> int:
    """Returns the nodes' GPUs, in thousandths of a GPU."""
    return MILLI * sum(len(node.state.machine.gpus) for node in nodes if node.state)


def gpu_demand(pod: Pod) -> int:
    """Returns the pod's request, in thousandths of a GPU."""
    limits = pod.limits.get(_CONTAINER, {})
    return limits.get(names.GPU_MEMORY) or MILLI * limits.get(names.WHOLE_GPU, 0)


def gpu_count(pod: Pod) -> int:
    limits = pod.limits.get(_CONTAINER, {})
    return limits.get(names.GPU_COUNT) or limits.get(names.WHOLE_GPU, 0)


def _named(rows: Iterable[Row], column: str, most: int) -> Iterator[tuple[str, Row]]:
    lines: dict[str, int] = {}
    for row in rows:
        if not (name := row.cells[column]):
            raise row.error(f"{column} is empty. Give it a name.")
        if lines.setdefault(name, row.line) != row.line:
            raise row.error(f"{quote(name)} is also on line {lines[name]}. Rename one.")
        if len(lines) > most:
            raise row.error(f"the limit is {most:,} rows. Give a part of the file.")
        yield name, row


def _cpu_and_memory(row: Row) -> tuple[int, int]:
    return row.number("cpu_milli", _LARGEST_AMOUNT), row.number("memory_mib", _LARGEST_AMOUNT) * MIB


@functools.lru_cache(256)
def _empty(gpus: int, model: str) -> NodeState:
    size = MILLI * GIB
    each = (Gpu(GpuUuid(f"GPU-{n}"), n, size, size, pool=Pool.AUTO, name=model) for n in range(gpus))
    return NodeState(Machine(tuple(each)))


def _pod(name: str, row: Row) -> Pod:
    count, each = row.number("num_gpu", MOST_GPUS), row.number("gpu_milli", MILLI, default=MILLI)
    if (count and not each) or (not count and 0 < each < MILLI):
        raise row.error(f"num_gpu is {count} and gpu_milli is {each}. Make both 0, or neither.")
    cpu, memory = _cpu_and_memory(row)
    amounts = (
        {names.WHOLE_GPU: count}
        if each == MILLI
        else {names.GPU_MEMORY: count * each, names.GPU_COUNT: count}
    )
    limits = {_CONTAINER: amounts} if count else {}
    models = frozenset(filter(None, map(str.strip, row.cells.get("gpu_spec", "").casefold().split("|")))) - {
        "nan"
    }
    return Pod(PodUid(name), name=name, cpu=cpu, memory=memory, limits=limits, models=models)
