"""The kubelet's calls. They run on the event loop, so none may wait for a disk, a lock or NVML."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence

from grpc import StatusCode

from nearfit._proto.deviceplugin import api_pb2 as api
from nearfit.host.cdi import GPU_UUIDS, VISIBLE_DEVICES
from nearfit.kubelet.calls import BadRequest, Context, Metered, call
from nearfit.model import names
from nearfit.model.errors import NearfitError, quote
from nearfit.model.units import GpuUuid, PodUid
from nearfit.node.frontends.deviceplugin.device_lists import DeviceList, Item
from nearfit.node.frontends.deviceplugin.requests import NotSeenYet
from nearfit.node.frontends.deviceplugin.slice_specs import new_cdi_name
from nearfit.node.frontends.deviceplugin.whole_gpus import Admission, OutOfUse, Terms
from nearfit.node.manager.manager import Refused, UnknownDevices
from nearfit.placement.links import best_set, loneliest_first
from nearfit.runtime.metrics import Metrics

Prepare = Callable[[str, frozenset[str]], Awaitable[None]]

# These add up to 13 s of the kubelet's 30.
_PAUSES_FOR_API_SERVER = [0.00625 * 2**n for n in range(11)]
_PATIENCE_FOR_CGROUPS = 1


_CODES: dict[type[Exception], StatusCode] = {
    BadRequest: StatusCode.INVALID_ARGUMENT,
    Refused: StatusCode.RESOURCE_EXHAUSTED,
    UnknownDevices: StatusCode.NOT_FOUND,
    NotSeenYet: StatusCode.UNAVAILABLE,
}


class Servicer(Metered):
    """What every resource has in common: its list, and the check of the IDs in a call."""

    codes = _CODES
    options = api.DevicePluginOptions()

    def __init__(self, resource: str, meters: Metrics) -> None:
        self.resource, self.meters = resource, meters
        self.offer = DeviceList({})
        meters.watchers[resource,] = 0
        self.on_watcher_change: Callable[[bool], None] = lambda joined: None
        self._listed: Mapping[str, Item] = {}
        self._listing = api.ListAndWatchResponse()
        self._changed = asyncio.Event()

    @property
    def watchers(self) -> int:
        return self.meters.watchers[self.resource,]

    def publish(self, offer: DeviceList) -> None:
        """Each list that we send makes the kubelet rewrite its checkpoint, so none is sent twice."""
        self.offer = offer
        if offer.items != self._listed and not offer.contested:
            self._listed, self._listing = offer.items, listing(offer)
            self._changed.set()
            self._changed = asyncio.Event()

    @call
    async def GetDevicePluginOptions(self, request: api.Empty) -> api.DevicePluginOptions:
        return self.options

    async def ListAndWatch(
        self, request: api.Empty, context: Context
    ) -> AsyncIterator[api.ListAndWatchResponse]:
        def leave(_: object) -> None:
            self.meters.watchers[self.resource,] -= 1
            self.on_watcher_change(False)

        context.add_done_callback(leave)  # type: ignore[arg-type]
        self.meters.watchers[self.resource,] += 1
        self.on_watcher_change(True)
        while True:
            changed = self._changed
            yield self._listing
            await changed.wait()

    @call
    async def GetPreferredAllocation(
        self, request: api.PreferredAllocationRequest
    ) -> api.PreferredAllocationResponse:
        response = api.PreferredAllocationResponse()
        for wish in request.container_requests:
            required = list(dict.fromkeys(wish.must_include_deviceIDs))
            available = list(dict.fromkeys([*required, *wish.available_deviceIDs]))
            self._check(available)
            if not len(required) <= wish.allocation_size <= len(available):
                raise BadRequest(
                    f"cannot choose {wish.allocation_size} of {len(available)} IDs, {len(required)} required"
                )
            response.container_responses.add(
                deviceIDs=await self._prefer(available, required, wish.allocation_size)
            )
        return response

    @call
    async def Allocate(self, request: api.AllocateRequest) -> api.AllocateResponse:
        response = api.AllocateResponse()
        for container in request.container_requests:
            await self._allocate(self._check(container.devices_ids), response.container_responses.add())
        return response

    @call
    async def PreStartContainer(self, request: api.PreStartContainerRequest) -> api.PreStartContainerResponse:
        await self._before_start(self._check(request.devices_ids))
        return api.PreStartContainerResponse()

    async def _prefer(self, available: list[str], required: list[str], size: int) -> Sequence[str]:
        return available[:size]

    async def _allocate(self, ids: frozenset[str], reply: api.ContainerAllocateResponse) -> None:
        """Fills in the reply."""

    async def _before_start(self, ids: frozenset[str]) -> None:
        """Returns once the container can start."""

    def _check(self, ids: Collection[str]) -> frozenset[str]:
        distinct = frozenset(ids)
        if not distinct <= self.offer.items.keys():
            unknown = min(distinct - self.offer.items.keys())
            raise BadRequest(
                f"{quote(unknown)} is not a device ID of {self.resource}. Use those that ListAndWatch gives."
            )
        if not ids or len(distinct) < len(ids):
            raise BadRequest(f"a request for {self.resource} must name each of its IDs once")
        return distinct


class CountedServicer(Servicer):
    """Admission only counts. The pod is placed when its first container starts."""

    options = api.DevicePluginOptions(pre_start_required=True)

    def __init__(self, resource: str, meters: Metrics, prepare: Prepare) -> None:
        super().__init__(resource, meters)
        self._prepare = prepare

    async def _allocate(self, ids: frozenset[str], reply: api.ContainerAllocateResponse) -> None:
        reply.cdi_devices.add(name=new_cdi_name())
        if self.resource == names.GPU_MEMORY:
            # The spec overrides this. A runtime that ignores CDI would otherwise obey the image's "all".
            reply.envs[VISIBLE_DEVICES] = "void"

    async def _before_start(self, ids: frozenset[str]) -> None:
        for pause in _PAUSES_FOR_API_SERVER:
            try:
                return await self._prepare(self.resource, ids)
            except NotSeenYet:
                await asyncio.sleep(pause)
        return await self._prepare(self.resource, ids)


class WholeServicer(Servicer):
    """The kubelet chooses and remembers these, so their containers restart even while we are down."""

    options = api.DevicePluginOptions(get_preferred_allocation_available=True)

    def __init__(
        self, meters: Metrics, terms: Callable[[], Terms], clock: Callable[[], float] = time.monotonic
    ) -> None:
        super().__init__(names.WHOLE_GPU, meters)
        self._terms = terms
        self._admission = Admission(clock)

    async def _prefer(self, available: list[str], required: list[str], size: int) -> Sequence[str]:
        terms, offered = self._terms(), set(available)
        in_order = [GpuUuid(id_) for id_ in self.offer.items if id_ in offered]
        occupied = await _occupied(terms, in_order)
        candidates = loneliest_first(self.offer.links, in_order)
        usable = [uuid for uuid in candidates if self._is_usable(uuid, terms) or uuid in required]
        free = [uuid for uuid in usable if uuid not in occupied or uuid in required]
        idle = [uuid for uuid in free if uuid not in terms.used or uuid in required]
        best = next(some for some in (idle, free, usable, candidates) if len(some) >= size)
        return best_set(self.offer.links, best, size, list(map(GpuUuid, required)))

    async def _allocate(self, ids: frozenset[str], reply: api.ContainerAllocateResponse) -> None:
        terms = self._terms()
        in_order = [GpuUuid(id_) for id_ in self.offer.items if id_ in ids]
        for uuid in in_order:
            if not self._is_usable(uuid, terms):
                raise OutOfUse(f"{uuid} is out of use, and 'nearfit status' says why. Create the pod again.")
        for name in self._admission.cdi_names(terms, in_order, await _occupied(terms, in_order)):
            reply.cdi_devices.add(name=name)
        reply.envs[VISIBLE_DEVICES] = reply.envs[GPU_UUIDS] = ",".join(in_order)

    def _is_usable(self, uuid: GpuUuid, terms: Terms) -> bool:
        return uuid in terms.offered and uuid in self.offer.items and self.offer.items[uuid].healthy


async def _occupied(terms: Terms, uuids: Collection[GpuUuid]) -> Mapping[str, PodUid]:
    """Usually the last holder has only just ended, and no reconciliation has seen that yet."""
    last: dict[str, PodUid] = {uuid: min(terms.holders[uuid]) for uuid in uuids if uuid in terms.holders}
    if last:
        with contextlib.suppress(TimeoutError, NearfitError):
            return await asyncio.wait_for(asyncio.to_thread(terms.occupied, last), _PATIENCE_FOR_CGROUPS)
    return last


def listing(offer: DeviceList) -> api.ListAndWatchResponse:
    message = api.ListAndWatchResponse()
    for id_, item in offer.items.items():
        device = message.devices.add(ID=id_, health="Healthy" if item.healthy else "Unhealthy")
        if item.numa is not None:
            device.topology.nodes.add(ID=item.numa)
    return message
