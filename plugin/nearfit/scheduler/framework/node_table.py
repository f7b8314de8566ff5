"""Every node's free capacity as arrays, so a plugin checks all nodes in one step. A node is a column."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearfit.model import names
from nearfit.model.request import ContainerRequest
from nearfit.model.units import GIB, WHOLE_PERCENT
from nearfit.placement.host_memory import usable_free_memory
from nearfit.scheduler.framework.affinity import Affinity
from nearfit.scheduler.framework.node_info import NodeInfo
from nearfit.scheduler.framework.search_budget import SearchProgress

Mask = NDArray[np.bool_]
Numbers = NDArray[Any]

_MOST_AFFINITIES, _MOST_SHAPES = 256, 32
_PER_GPU = {
    "size": np.int32,
    "free": np.int32,
    "percent": np.int32,
    "usable": np.int32,
    "shared": np.bool_,
    "near": np.int32,
    "idle": np.bool_,
}
_FREE_IDS = {
    names.GPU_MEMORY: "gib_ids",
    names.GPU_PERCENT: "percent_ids",
    names.GPU_COUNT: "count_ids",
    names.WHOLE_GPU: "whole",
}
_PER_NODE = {
    **dict.fromkeys(("alive", "has_state", "has_one_pool"), np.bool_),
    **dict.fromkeys(
        ("cpu", "memory", "pods", "cpu_total", "whole_total", "host_best", "host_total", "host_all"),
        np.int64,
    ),
    **dict.fromkeys(_FREE_IDS.values(), np.int64),
    **dict.fromkeys(("model", "topology"), np.int32),
    **dict.fromkeys(("largest_gpu", "gpus", "gpus_free"), np.float32),
    **dict.fromkeys(("lowest_priority", "lowest_priority_of_all"), np.float64),
}


class NodeTable:
    # These have a row for each GPU, with sizes in GiB. A GPU that is not available for slices has zeros.
    size: Numbers
    free: Numbers
    percent: Numbers
    usable: Numbers
    """The free memory, limited to the part of the GPU that the free percentage stands for."""
    shared: Mask
    near: Numbers
    """The host memory that a pod on this GPU alone could have."""
    idle: Mask
    """The GPU can be given whole. This alone is also set for a GPU that is never sliced."""
    # These have one value for each node. The first four are free amounts.
    cpu: Numbers
    memory: Numbers
    whole: Numbers
    pods: Numbers
    cpu_total: Numbers
    whole_total: Numbers
    host_best: Numbers
    host_total: Numbers
    host_all: Numbers
    """The free host memory in GiB: on the best NUMA node, on all that have a whole GiB, and on all."""
    alive: Mask
    has_state: Mask
    has_one_pool: Mask
    model: Numbers
    topology: Numbers
    """This is equal for nodes whose GPUs are linked alike."""
    largest_gpu: Numbers
    """The GiB of the node's largest GPU, and at least 1."""
    gpus: Numbers
    gpus_free: Numbers
    lowest_priority: Numbers
    lowest_priority_of_all: Numbers
    """The lowest priority of a possible victim: among pods with our resources, and among all pods."""

    def __init__(self, infos: Iterable[NodeInfo] = ()) -> None:
        self.infos: list[NodeInfo | None] = []
        self.columns: dict[str, int] = {}
        self.renumbered = 0
        """How often a node has given up its column."""
        self.models: dict[str, int] = {}
        self._topologies: dict[tuple[int, ...], int] = {}
        self._vacant: list[int] = []
        self._admitting: dict[Affinity, Mask] = {}
        self._progress: dict[Hashable, SearchProgress] = {}
        self._undo: dict[int, NodeInfo] | None = None
        self._resize(1, 1)
        for info in infos:
            self.put(info)

    def __len__(self) -> int:
        return len(self.alive)

    def info(self, column: int) -> NodeInfo:
        found = self.infos[column]
        assert found
        return found

    def free_ids(self, resource: str) -> Numbers:
        found: Numbers = getattr(self, _FREE_IDS[resource])
        return found

    def gib_for(self, gpu_slice: ContainerRequest) -> Numbers | int:
        """The slice's GiB, which for a percent alone differ from GPU to GPU."""
        return gpu_slice.gpu_memory // GIB or np.maximum(1, self.size * gpu_slice.percent // WHOLE_PERCENT)

    def mask(self, columns: Numbers | list[int]) -> Mask:
        found = np.zeros(len(self), np.bool_)
        found[columns] = True
        return found

    def named(self, nodes: Iterable[str]) -> Mask:
        """Names that the table does not have are ignored."""
        return self.mask([self.columns[name] for name in nodes if name in self.columns])

    def admitting(self, affinity: Affinity) -> Mask:
        if affinity not in self._admitting:
            if len(self._admitting) >= _MOST_AFFINITIES:
                del self._admitting[next(iter(self._admitting))]
            self._admitting[affinity] = self.mask(
                [column for column, info in enumerate(self.infos) if info and _admits(info, affinity)]
            )
        return self._admitting[affinity]

    def progress(self, shape: Hashable) -> SearchProgress:
        """Returns the search progress of a pod shape. Only the most recently used shapes are kept."""
        for idle in [key for key, found in self._progress.items() if not (found.refusals or found.searched)]:
            del self._progress[idle]
        found = self._progress[shape] = self._progress.pop(shape, SearchProgress())
        if len(self._progress) > _MOST_SHAPES:
            del self._progress[next(iter(self._progress))]
        return found

    @contextlib.contextmanager
    def draft(self) -> Iterator[None]:
        """Undoes every `put` that is made inside the block."""
        outer, self._undo = self._undo, {}
        try:
            yield
        finally:
            undo, self._undo = self._undo, None
            for info in undo.values():
                self.put(info)
            self._undo = outer

    def drop(self, name: str) -> None:
        if (column := self.columns.pop(name, None)) is not None:
            self.infos[column], self.alive[column] = None, False
            self._vacant.append(column)
            self.renumbered += 1

    def put(self, info: NodeInfo) -> None:
        node, state = info.node, info.state
        column, machine = self._column(node.name, len(state.machine.gpus)), state.machine
        before, self.infos[column] = self.infos[column], info
        if before and self._undo is not None:
            self._undo.setdefault(column, before)
        if before is None or (before.node.labels, before.node.taints) != (node.labels, node.taints):
            for affinity, mask in self._admitting.items():
                mask[column] = _admits(info, affinity)
        host = usable_free_memory(state)
        host_total, rows = sum(host.values()) // GIB, [(0,) * len(_PER_GPU)] * len(self.size)
        idle = state.idle_gpus()
        for row, gpu in enumerate(machine.gpus):
            if gpu.can_be_sliced and not gpu.unavailable and not state.unaccounted:
                load, size, local_node = (
                    state.load(gpu.uuid),
                    gpu.allocatable // GIB,
                    machine.local_node[gpu.uuid],
                )
                free = 0 if load.exclusive else max(0, gpu.allocatable - load.memory) // GIB
                percent = max(0, WHOLE_PERCENT - load.percent)
                near = host_total if local_node is None else state.numa_free[local_node] // GIB
                rows[row] = (
                    size,
                    free,
                    percent,
                    min(free, size * percent // WHOLE_PERCENT),
                    load.tenants > 0,
                    near,
                    gpu.uuid in idle,
                )
            elif gpu.uuid in idle:
                rows[row] = (*rows[row][:-1], True)
        by_name = dict(zip(_PER_GPU, zip(*rows, strict=True), strict=True))
        for name, values in by_name.items():
            getattr(self, name)[:, column] = values
        self.largest_gpu[column] = largest_gpu = max(1, *by_name["size"])
        self.gpus[column], self.gpus_free[column] = (
            sum(by_name["size"]) / largest_gpu,
            sum(by_name["free"]) / largest_gpu,
        )
        self.alive[column], self.has_state[column] = True, node.state is not None and not state.unaccounted
        self.cpu[column], self.memory[column], _, self.pods[column] = info.free
        for resource, count in info.free_ids().items():
            self.free_ids(resource)[column] = count
        self.cpu_total[column], self.whole_total[column] = node.cpu, node.whole_gpus
        self.has_one_pool[column] = has_one_pool = node.has_one_pool
        if has_one_pool:
            self.whole_total[column] = sum(gpu.can_be_whole and not gpu.unavailable for gpu in machine.gpus)
        self.host_best[column], self.host_total[column] = max(host.values(), default=0) // GIB, host_total
        self.host_all[column] = sum(state.numa_free.values()) // GIB
        pods, most = (
            [pod for pod in info.pods.values() if not pod.is_unevictable],
            -np.inf if info.terminating_pods else np.inf,
        )
        self.lowest_priority[column] = min([most, *(pod.priority for pod in pods if pod.limits)])
        self.lowest_priority_of_all[column] = min([most, *(pod.priority for pod in pods)])
        if before is None or before.state.machine != machine:
            self.model[column] = self.models.setdefault(info.model, len(self.models))
            links = tuple(machine.links.get(a, {}).get(b, 0) for a in machine.gpu for b in machine.gpu)
            self.topology[column] = self._topologies.setdefault(links, len(self._topologies))

    def _column(self, name: str, gpus: int) -> int:
        if name not in self.columns:
            if not self._vacant:
                self._vacant.append(len(self.infos))
                self.infos.append(None)
            self.columns[name] = self._vacant.pop()
        rows, columns = self.size.shape
        if gpus > rows or len(self.infos) > columns:
            # Every plugin pays for each spare column, so there are few.
            self._resize(
                max(rows, gpus), columns if len(self.infos) <= columns else columns + columns // 16 + 1
            )
        return self.columns[name]

    def _resize(self, rows: int, columns: int) -> None:
        self._admitting.clear()
        for kinds, shape in ((_PER_GPU, (rows, columns)), (_PER_NODE, (columns,))):
            for name, kind in kinds.items():
                grown: Numbers = np.full(shape, name == "largest_gpu", kind)
                if (old := getattr(self, name, None)) is not None:
                    grown[tuple(map(slice, old.shape))] = old
                setattr(self, name, grown)


def _admits(info: NodeInfo, affinity: Affinity) -> bool:
    return not affinity.objection(info.node.labels, info.node.taints)
