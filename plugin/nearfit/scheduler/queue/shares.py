"""Each namespace's share of the GPUs, which orders the workloads of one priority."""

from collections.abc import Callable, Iterable

from nearfit.model import names
from nearfit.model.allocation import gpu_share
from nearfit.model.units import PodUid
from nearfit.scheduler.cache.cluster import Cache
from nearfit.scheduler.framework.pods import Pod


class NamespaceShares:
    """Shares are in thousandths of the largest GPU. A pod counts once, however often it is added."""

    def __init__(self, cache: Cache, on_change: Callable[[str, int], object], *, enabled: bool) -> None:
        self._cache, self._on_change, self._enabled = cache, on_change, enabled
        self._counted: dict[PodUid, tuple[str, int]] = {}
        self._largest_gpu, self._node_count = 1, -1

    def add(self, pod: Pod) -> None:
        if not (self._enabled and pod.limits) or pod.uid in self._counted:
            return
        if self._largest_gpu <= 1 or self._node_count != len(self._cache.nodes):
            self._largest_gpu = int(self._cache.table.largest_gpu.max())
            self._node_count = len(self._cache.nodes)
        sliced = gpu_share(pod.total(names.GPU_MEMORY), pod.total(names.GPU_PERCENT), self._largest_gpu)
        share = self._counted[pod.uid] = pod.namespace, round(1000 * (sliced + pod.whole_gpus))
        self._on_change(*share)

    def remove(self, uids: Iterable[PodUid]) -> None:
        for uid in uids:
            if share := self._counted.pop(uid, None):
                self._on_change(share[0], -share[1])
