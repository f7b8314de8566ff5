"""Deciding who came first for an idle GPU: the kubelet's `Allocate`, or the placement of a slice.

`Allocate` runs on the event loop and cannot wait for the manager, which records its pod only once that has
a cgroup. Until then the GPU is promised: in memory at first, and then by the kubelet's own checkpoint.
"""

import threading
from collections.abc import Callable, Collection, Set
from dataclasses import dataclass

from nearfit.kubelet.device_checkpoint import DeviceCheckpoint
from nearfit.model.machine import Pool
from nearfit.model.state import NodeState
from nearfit.model.units import GpuUuid, PodUid
from nearfit.node.frontends.deviceplugin.holders import Holders

# The kubelet calls `Allocate` straight after it has asked for advice.
_ADVICE_SECONDS = 0.1
# Any checkpoint that the kubelet begins this long after our reply has the pod, unless the pod has ended.
_NOTED_SECONDS = 2
_LONGEST_SECONDS = 60


@dataclass(slots=True)
class _Promise:
    made: float
    holders_before: Collection[PodUid]
    checked: bool = False
    outdated: DeviceCheckpoint | None = None
    """The last checkpoint that the kubelet may have written before it had our reply."""


class Promises:
    """Any thread may call it. Its lock is never held over I/O."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self._lock = clock, threading.Lock()
        self._promises: dict[GpuUuid, _Promise] = {}
        self._advised: dict[GpuUuid, float] = {}
        self.sliced: Set[GpuUuid] = frozenset()
        """The GPUs that have slices, or will have once the manager's write has ended."""

    @property
    def are_open(self) -> bool:
        return bool(self._promises)

    def advise(self, uuids: Collection[GpuUuid]) -> bool:
        """Keeps slices off these GPUs for a moment. False if a slice has just taken one of them."""
        with self._lock:
            if is_free := self.sliced.isdisjoint(uuids):
                self._advised = dict.fromkeys(uuids, self._clock() + _ADVICE_SECONDS)
            return is_free

    def promise(self, uuid: GpuUuid, holders_before: Collection[PodUid]) -> bool:
        """Keeps new slices off the GPU. False if it has slices, for which the pod must then wait."""
        with self._lock:
            self._advised.pop(uuid, None)
            self._promises[uuid] = _Promise(self._clock(), holders_before)
            return uuid not in self.sliced

    def has(self, uuid: GpuUuid) -> bool:
        return uuid in self._promises

    def retract(self, uuids: Collection[GpuUuid]) -> None:
        with self._lock:
            for uuid in uuids:
                self._promises.pop(uuid, None)

    def take_for_slices(self, uuids: Collection[GpuUuid]) -> dict[GpuUuid, None]:
        """Takes all of them, or none. Returns those that were promised first."""
        with self._lock:
            if not (lost := dict.fromkeys(uuid for uuid in self._open() if uuid in uuids)):
                self.sliced = {*self.sliced, *uuids}
            return lost

    def follow(self, state: NodeState, holders: Holders) -> None:
        """Forgets the promises that the committed state or the kubelet's checkpoint now shows."""
        now = self._clock()
        with self._lock:
            self.sliced = state.sliced.keys()
            for uuid, promise in list(self._promises.items()):
                is_noted = promise.checked and holders.checkpoint is not promise.outdated
                if (
                    is_noted
                    or state.whole_holders(uuid).difference(promise.holders_before)
                    or now - promise.made > _LONGEST_SECONDS
                ):
                    del self._promises[uuid]
                elif now - promise.made > _NOTED_SECONDS:
                    promise.checked, promise.outdated = True, holders.checkpoint

    def promised(self, state: NodeState, holders: Holders) -> dict[GpuUuid, PodUid | None]:
        """The value for `NodeState.promised`."""
        with self._lock:
            found: dict[GpuUuid, PodUid | None] = dict.fromkeys(self._open())
        for id_, pod in holders.whole(holders.admitted.union(state.held_back)).items():
            found[GpuUuid(id_)] = pod
        gpus = state.machine.gpu
        return {uuid: to for uuid, to in found.items() if uuid in gpus and gpus[uuid].pool is Pool.AUTO}

    def _open(self) -> list[GpuUuid]:
        now = self._clock()
        return [*self._promises, *(uuid for uuid, until in self._advised.items() if now < until)]
