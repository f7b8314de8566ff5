"""The kubelet's calls. They run on the event loop, so none may wait for a disk, a lock or NVML."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any

from grpc import StatusCode
from grpc.aio import ServicerContext

from nearfit._proto.deviceplugin import api_pb2 as api
from nearfit.core import names
from nearfit.core.errors import NearfitError, quote
from nearfit.core.links import best_set, loneliest_first
from nearfit.core.units import GpuUuid
from nearfit.host.cdi import VISIBLE_DEVICES
from nearfit.node.demands import NotSeenYet
from nearfit.node.keeper import Refused, UnknownDevices
from nearfit.node.offers import Item, Offer
from nearfit.node.specs import new_cdi_name, whole_cdi_name

log = logging.getLogger(__name__)

Context = ServicerContext[Any, Any]
Prepare = Callable[[str, frozenset[str]], Awaitable[None]]

# These add up to 13 s of the kubelet's 30.
_PAUSES_FOR_API_SERVER = [0.05 * 2**n for n in range(8)]
_CODES: dict[type[Exception], StatusCode] = {
    Refused: StatusCode.RESOURCE_EXHAUSTED,
    UnknownDevices: StatusCode.NOT_FOUND,
    NotSeenYet: StatusCode.UNAVAILABLE,
}


class Servicer:
    """What every resource has in common: its list, and the check of the IDs in a call."""

    options = api.DevicePluginOptions()

    def __init__(self, resource: str) -> None:
        self.resource = resource
        self.offer = Offer({})
        self.watchers = 0
        self.on_watcher_change: Callable[[bool], None] = lambda joined: None
        self._listed: Mapping[str, Item] = {}
        self._listing = api.ListAndWatchResponse()
        self._changed = asyncio.Event()

    def publish(self, offer: Offer) -> None:
        """Each list that we send makes the kubelet rewrite its checkpoint, so none is sent twice."""
        self.offer = offer
        if offer.items != self._listed and not offer.contested:
            self._listed, self._listing = offer.items, listing(offer)
            self._changed.set()
            self._changed = asyncio.Event()

    async def GetDevicePluginOptions(self, request: api.Empty, context: Context) -> api.DevicePluginOptions:
        return self.options

    async def ListAndWatch(
        self, request: api.Empty, context: Context
    ) -> AsyncIterator[api.ListAndWatchResponse]:
        def leave(_: object) -> None:
            self.watchers -= 1
            self.on_watcher_change(False)

        context.add_done_callback(leave)  # type: ignore[arg-type]
        self.watchers += 1
        self.on_watcher_change(True)
        while True:
            changed = self._changed
            yield self._listing
            await changed.wait()

    async def GetPreferredAllocation(
        self, request: api.PreferredAllocationRequest, context: Context
    ) -> api.PreferredAllocationResponse:
        response = api.PreferredAllocationResponse()
        for wish in request.container_requests:
            required = list(dict.fromkeys(wish.must_include_deviceIDs))
            available = list(dict.fromkeys([*required, *wish.available_deviceIDs]))
            await self._check(available, context)
            if not len(required) <= wish.allocation_size <= len(available):
                await context.abort(
                    StatusCode.INVALID_ARGUMENT,
                    f"cannot choose {wish.allocation_size} of {len(available)} IDs, {len(required)} required",
                )
            response.container_responses.add(
                deviceIDs=self._prefer(available, required, wish.allocation_size)
            )
        return response

    async def Allocate(self, request: api.AllocateRequest, context: Context) -> api.AllocateResponse:
        response = api.AllocateResponse()
        for container in request.container_requests:
            await self._check(container.devices_ids, context)
            try:
                self._allocate(container.devices_ids, response.container_responses.add())
            except Refused as refusal:
                await context.abort(StatusCode.FAILED_PRECONDITION, str(refusal))
        return response

    async def PreStartContainer(
        self, request: api.PreStartContainerRequest, context: Context
    ) -> api.PreStartContainerResponse:
        await self._check(request.devices_ids, context)
        return api.PreStartContainerResponse()

    def _prefer(self, available: list[str], required: list[str], size: int) -> Sequence[str]:
        return available[:size]

    def _allocate(self, ids: Sequence[str], reply: api.ContainerAllocateResponse) -> None:
        """Fills in the reply."""

    async def _check(self, ids: Collection[str], context: Context) -> None:
        distinct = set(ids)
        if not distinct <= self.offer.items.keys():
            unknown = min(distinct - self.offer.items.keys())
            await context.abort(
                StatusCode.INVALID_ARGUMENT,
                f"{quote(unknown)} is not a device ID of {self.resource}. Use those that ListAndWatch gives.",
            )
        if not ids or len(distinct) < len(ids):
            await context.abort(
                StatusCode.INVALID_ARGUMENT, f"a request for {self.resource} must name each of its IDs once"
            )


class CountedServicer(Servicer):
    """Admission only counts. The pod is placed when its first container starts."""

    options = api.DevicePluginOptions(pre_start_required=True)

    def __init__(self, resource: str, prepare: Prepare) -> None:
        super().__init__(resource)
        self._prepare = prepare

    def _allocate(self, ids: Sequence[str], reply: api.ContainerAllocateResponse) -> None:
        reply.cdi_devices.add(name=new_cdi_name())
        if self.resource == names.GPU_MEMORY:
            # The spec overrides this. A runtime that ignores CDI would otherwise obey the image's "all".
            reply.envs[VISIBLE_DEVICES] = "void"

    async def PreStartContainer(
        self, request: api.PreStartContainerRequest, context: Context
    ) -> api.PreStartContainerResponse:
        response = await super().PreStartContainer(request, context)
        try:
            await self._prepare_once_seen(frozenset(request.devices_ids))
        except (NearfitError, OSError) as error:
            await context.abort(_CODES.get(type(error), StatusCode.FAILED_PRECONDITION), f"nearfit: {error}")
        return response

    async def _prepare_once_seen(self, ids: frozenset[str]) -> None:
        for pause in _PAUSES_FOR_API_SERVER:
            try:
                return await self._prepare(self.resource, ids)
            except NotSeenYet:
                await asyncio.sleep(pause)
        return await self._prepare(self.resource, ids)


class WholeServicer(Servicer):
    """The kubelet chooses and remembers these, so their containers restart even while we are down."""

    options = api.DevicePluginOptions(get_preferred_allocation_available=True)

    def __init__(self, *, by_cdi: bool) -> None:
        super().__init__(names.WHOLE_GPU)
        self._by_cdi = by_cdi

    def _prefer(self, available: list[str], required: list[str], size: int) -> Sequence[str]:
        offered = set(available)
        in_order = [GpuUuid(id_) for id_ in self.offer.items if id_ in offered]
        candidates = loneliest_first(self.offer.links, in_order)
        healthy = [uuid for uuid in candidates if self.offer.items[uuid].healthy or uuid in required]
        return best_set(
            self.offer.links,
            healthy if len(healthy) >= size else candidates,
            size,
            list(map(GpuUuid, required)),
        )

    def _allocate(self, ids: Sequence[str], reply: api.ContainerAllocateResponse) -> None:
        for id_ in ids:
            if not self.offer.items[id_].healthy:
                raise Refused(f"{id_} is out of use, and 'nearfit status' says why. Create the pod again.")
            if self._by_cdi:
                reply.cdi_devices.add(name=whole_cdi_name(id_))
        reply.envs[VISIBLE_DEVICES] = ",".join(id_ for id_ in self.offer.items if id_ in ids)


def listing(offer: Offer) -> api.ListAndWatchResponse:
    message = api.ListAndWatchResponse()
    for id_, item in offer.items.items():
        device = message.devices.add(ID=id_, health="Healthy" if item.healthy else "Unhealthy")
        if item.numa is not None:
            device.topology.nodes.add(ID=item.numa)
    return message
