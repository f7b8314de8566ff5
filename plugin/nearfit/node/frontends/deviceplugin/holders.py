"""Which pods in the kubelet's checkpoint still hold their device IDs. Pods that have ended linger there."""

from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import dataclass
from math import inf

from nearfit.kube.pods import NodePods
from nearfit.kubelet.device_checkpoint import DeviceCheckpoint, PodDevices
from nearfit.model import names
from nearfit.model.units import PodUid

# Our watch of the API server is never further behind the kubelet's than this, unless it has failed.
_WATCH_LAG_SECONDS = 10


@dataclass(frozen=True, slots=True)
class Holders:
    """The pods in the kubelet's checkpoint, and which of them have or had a cgroup."""

    checkpoint: DeviceCheckpoint | None = None
    live: frozenset[PodUid] = frozenset()
    once_live: frozenset[PodUid] = frozenset()
    admitted: frozenset[PodUid] = frozenset()
    """Those that have no cgroup yet, and may still start."""

    def devices(self) -> Iterator[tuple[PodUid, PodDevices]]:
        if self.checkpoint:
            yield from ((pod, self.checkpoint.devices(pod)) for pod in self.checkpoint.pods)

    def whole(self, pods: Set[PodUid]) -> dict[str, PodUid]:
        """The IDs of nvidia.com/gpu that these pods hold."""
        entries = self.checkpoint.uncounted if self.checkpoint and pods else ()
        held = (
            (pod, ids) for pod, _, resource, ids in entries if resource == names.WHOLE_GPU and pod in pods
        )
        return {id_: pod for pod, ids in held for id_ in ids}

    def whole_ids(self) -> set[str]:
        """The IDs of nvidia.com/gpu that live pods hold, including pods that wait for their GPU."""
        return set(self.whole(self.live))


class HolderTracker:
    def __init__(self, api: NodePods | None, clock: Callable[[], float], started: Iterable[PodUid]) -> None:
        """`started` has the pods that an earlier process saw alive during this boot."""
        self._api, self._clock, self._started = api, clock, frozenset(started)
        self._noticed: dict[PodUid, float] = {}
        self.holders = Holders()

    def update(self, checkpoint: DeviceCheckpoint | None, cgroups: Iterable[PodUid] | None) -> None:
        """What could not be read this time stays as it was."""
        before, now = self.holders, self._clock()
        checkpoint = checkpoint or before.checkpoint
        pods = frozenset(checkpoint.pods if checkpoint else ())
        live = pods.intersection(before.live if cgroups is None else cgroups)
        once_live = live | (pods & before.once_live)
        # The API server's first list is newer than the first checkpoint that we read, so it cannot lag.
        since = now if before.checkpoint else -inf
        self._noticed = {pod: self._noticed.get(pod, since) for pod in pods - once_live - self._started}
        admitted = frozenset(pod for pod, at in self._noticed.items() if not self._has_ended(pod, now - at))
        self.holders = Holders(checkpoint, live, once_live, admitted)

    def _has_ended(self, pod: PodUid, age: float) -> bool:
        if self._api is None or not self._api.is_current:
            return False
        seen = self._api.get(pod)
        return seen.finished if seen else age > _WATCH_LAG_SECONDS
