"""The kubelet's calls. They run on the event loop, so none may wait for a disk, a lock or NVML."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence

from grpc import StatusCode

from nearfit._proto.deviceplugin import api_pb2 as api
from nearfit.host.cdi import VISIBLE_DEVICES
from nearfit.kubelet.calls import BadRequest, Context, KubeletMetrics, Metered, call
from nearfit.model.errors import NearfitError, quote
from nearfit.model.request import asks_for_slice
from nearfit.node.frontends.deviceplugin.departures import STEP_SECONDS, Departures
from nearfit.node.frontends.deviceplugin.device_lists import DeviceList, Item
from nearfit.node.frontends.deviceplugin.requests import NotSeenYet
from nearfit.node.frontends.deviceplugin.slice_specs import new_cdi_name
from nearfit.node.frontends.deviceplugin.slices import Refused

Prepare = Callable[[frozenset[str]], Awaitable[None]]

# These add up to 13 s. The kubelet waits 30 s for PreStartContainer.
_PAUSES_FOR_API_SERVER = [0.00625 * 2**n for n in range(11)]


class UnknownDevices(NearfitError):
    """No live pod holds the device IDs in the call."""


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

    def __init__(self, resource: str, metrics: KubeletMetrics) -> None:
        self.resource, self.metrics = resource, metrics
        self.device_list = DeviceList({})
        self.watchers = 0
        self.sent: Mapping[str, Item] = {}
        """The last list that a stream has taken."""
        metrics.watchers.labels(resource).set_function(lambda: self.watchers)
        self.on_watcher_change: Callable[[bool], None] = lambda joined: None
        self._listed: Mapping[str, Item] = {}
        self._changed = asyncio.Event()

    def publish(self, device_list: DeviceList) -> None:
        self.device_list = device_list
        if device_list.items != self._listed and not device_list.contested:
            self._listed = device_list.items
            self._changed.set()
            self._changed = asyncio.Event()

    @call
    async def GetDevicePluginOptions(self, request: api.Empty) -> api.DevicePluginOptions:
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
        departures, last, waited = Departures(), None, 0.0
        while True:
            changed, items = self._changed, self._listed
            # Each list that we send makes the kubelet rewrite its checkpoint, so none is sent twice.
            if (shown := departures.show(items, waited)) != last and not self.device_list.contested:
                yield listing(last := shown)
            self.sent, began = items, time.monotonic()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(STEP_SECONDS if departures.are_pending else None):
                    await changed.wait()
            waited = time.monotonic() - began

    @call
    async def GetPreferredAllocation(
        self, request: api.PreferredAllocationRequest
    ) -> api.PreferredAllocationResponse:
        response = api.PreferredAllocationResponse()
        for wanted in request.container_requests:
            required = list(dict.fromkeys(wanted.must_include_deviceIDs))
            available = list(dict.fromkeys([*required, *wanted.available_deviceIDs]))
            self._check(available)
            if not len(required) <= wanted.allocation_size <= len(available):
                raise BadRequest(
                    f"cannot choose {wanted.allocation_size} of {len(available)} IDs, "
                    f"{len(required)} required"
                )
            response.container_responses.add(
                deviceIDs=await self._prefer(available, required, wanted.allocation_size)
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
        listed = self.device_list
        if not distinct <= listed.items.keys() and (
            unknown := distinct.difference(listed.items, listed.withdrawn)
        ):
            raise BadRequest(
                f"{quote(min(unknown))} is not a device ID of {self.resource}. "
                "Use those that ListAndWatch gives."
            )
        if not ids or len(distinct) < len(ids):
            raise BadRequest(f"a request for {self.resource} must name each of its IDs once")
        return distinct


class CountedServicer(Servicer):
    """Admission only counts. The pod is placed when its first container starts."""

    options = api.DevicePluginOptions(pre_start_required=True)

    def __init__(self, resource: str, metrics: KubeletMetrics, prepare: Prepare) -> None:
        super().__init__(resource, metrics)
        self._prepare = prepare

    async def _allocate(self, ids: frozenset[str], reply: api.ContainerAllocateResponse) -> None:
        reply.cdi_devices.add(name=new_cdi_name())
        if asks_for_slice([self.resource]):
            # The spec overrides this. A runtime that ignores CDI would otherwise obey the image's "all".
            reply.envs[VISIBLE_DEVICES] = "void"

    async def _before_start(self, ids: frozenset[str]) -> None:
        for pause in _PAUSES_FOR_API_SERVER:
            try:
                return await self._prepare(ids)
            except NotSeenYet:
                await asyncio.sleep(pause)
        return await self._prepare(ids)


def listing(items: Mapping[str, Item]) -> api.ListAndWatchResponse:
    message = api.ListAndWatchResponse()
    for id_, item in items.items():
        device = message.devices.add(ID=id_, health="Healthy" if item.healthy else "Unhealthy")
        if item.numa is not None:
            device.topology.nodes.add(ID=item.numa)
    return message
