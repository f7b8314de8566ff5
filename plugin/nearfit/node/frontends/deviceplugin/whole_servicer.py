"""The kubelet's calls for nvidia.com/gpu. They run on the event loop, and never wait for the manager."""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence

from nearfit._proto.deviceplugin import api_pb2 as api
from nearfit.host.cdi import GPU_UUIDS, VISIBLE_DEVICES
from nearfit.kube.pods import NodePods
from nearfit.kubelet.calls import KubeletMetrics
from nearfit.model import names
from nearfit.model.errors import NearfitError
from nearfit.model.machine import Pool
from nearfit.model.units import GpuUuid, PodUid
from nearfit.node.frontends.deviceplugin.promises import Promises
from nearfit.node.frontends.deviceplugin.servicers import Servicer
from nearfit.node.frontends.deviceplugin.whole_admission import Admission, OutOfUse, WholeGpuSnapshot
from nearfit.node.frontends.deviceplugin.whole_advice import Expected, advise

_CGROUP_READ_TIMEOUT = 1
# These add up to 0.13 s. The kubelet admits no other pod meanwhile.
_PAUSES_FOR_PLAN = [0.002 * 2**n for n in range(6)]


class WholeServicer(Servicer):
    """The kubelet chooses and remembers whole GPUs, so their containers restart even while we are down."""

    options = api.DevicePluginOptions(get_preferred_allocation_available=True)

    def __init__(
        self,
        metrics: KubeletMetrics,
        snapshot: Callable[[], WholeGpuSnapshot],
        promises: Promises,
        on_promise: Callable[[], None],
        pods: NodePods | None,
        clock: Callable[[], float],
    ) -> None:
        super().__init__(names.WHOLE_GPU, metrics)
        self._on_promise = on_promise
        self._snapshot, self._promises, self._pods = snapshot, promises, pods
        self._admission = Admission(clock)

    async def _prefer(self, available: list[str], required: list[str], size: int) -> Sequence[str]:
        expected, in_order = await self._expected(), self._in_order(set(available))
        occupied = await _occupied(snapshot := self._snapshot(), in_order)
        unusable = [uuid for uuid in in_order if not self._is_usable(uuid, snapshot)]

        def choose() -> tuple[GpuUuid, ...]:
            avoid = unusable, self._promises.sliced, occupied, snapshot.state.unallocated_use
            return advise(snapshot.state, in_order, list(map(GpuUuid, required)), size, avoid, expected)

        if not self._promises.advise(chosen := choose()):
            self._promises.advise(chosen := choose())
        return chosen

    async def _expected(self) -> Expected:
        """Once our watch shows the pod that is being admitted, it shows those that were bound before it."""
        pods, state = self._pods, self._snapshot().state
        if not (pods and pods.is_current and any(gpu.pool is Pool.AUTO for gpu in state.machine.gpus)):
            return Expected()
        for pause in _PAUSES_FOR_PLAN:
            if (expected := Expected.of(pods, self._snapshot().state)).has_whole_pod:
                break
            await asyncio.sleep(pause)
        return expected

    async def _allocate(self, ids: frozenset[str], reply: api.ContainerAllocateResponse) -> None:
        snapshot, in_order = self._snapshot(), self._in_order(ids)
        for uuid in in_order:
            if not self._is_usable(uuid, snapshot):
                raise OutOfUse(f"{uuid} is out of use, and 'nearfit status' says why. Create the pod again.")
        occupied: dict[str, str] = {}
        pooled = [uuid for uuid in in_order if snapshot.state.machine.gpu[uuid].pool is Pool.AUTO]
        unpromised = [uuid for uuid in pooled if not self._promises.has(uuid)]
        for uuid in pooled:
            self._on_promise()
            if not self._promises.promise(uuid, snapshot.known_holders(uuid)):
                occupied[uuid] = "a pod with a slice"
        occupied |= {uuid: f"pod {pod}" for uuid, pod in (await _occupied(snapshot, in_order)).items()}
        try:
            cdi_names = self._admission.cdi_names(snapshot, in_order, occupied)
        except OutOfUse:
            self._promises.retract(unpromised)
            raise
        for name in cdi_names:
            reply.cdi_devices.add(name=name)
        reply.envs[VISIBLE_DEVICES] = reply.envs[GPU_UUIDS] = ",".join(in_order)

    def _in_order(self, ids: Collection[str]) -> list[GpuUuid]:
        return [GpuUuid(id_) for id_ in (*self.device_list.items, *self.device_list.withdrawn) if id_ in ids]

    def _is_usable(self, uuid: GpuUuid, snapshot: WholeGpuSnapshot) -> bool:
        item = self.device_list.items.get(uuid)
        return uuid in snapshot.offered and (item.healthy if item else uuid in self.device_list.withdrawn)


async def _occupied(snapshot: WholeGpuSnapshot, uuids: Collection[GpuUuid]) -> Mapping[str, PodUid]:
    """Reads the cgroups, since the last holder has usually just ended, after the last reconciliation."""
    last: dict[str, PodUid] = {
        uuid: min(snapshot.holders[uuid]) for uuid in uuids if uuid in snapshot.holders
    }
    if last:
        with contextlib.suppress(TimeoutError, NearfitError):
            return await asyncio.wait_for(asyncio.to_thread(snapshot.occupied, last), _CGROUP_READ_TIMEOUT)
    return last
