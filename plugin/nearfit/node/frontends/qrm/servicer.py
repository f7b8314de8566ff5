"""The QRM caller's calls. Those that change nothing read a snapshot, and never wait for the keeper."""

import asyncio
import time
from typing import TypeVar

from grpc import StatusCode

from nearfit._proto.qrm import api_pb2 as api
from nearfit.kube.pods import NodePods
from nearfit.kubelet.calls import BadRequest, Metered, call
from nearfit.model import names
from nearfit.model.errors import NearfitError, quote
from nearfit.model.request import Ask, BadDemand, Demand, Wishes
from nearfit.model.state import Books
from nearfit.model.units import PodUid
from nearfit.node.frontends.qrm import replies
from nearfit.node.frontends.qrm.requests import Message, Reader
from nearfit.node.manager.manager import Keeper
from nearfit.placement.qrm.hints import hints
from nearfit.placement.qrm.names import MEMORY
from nearfit.placement.qrm.policy import Outcome, allocate, remove
from nearfit.placement.qrm.request import NoRoom, Request, Unsupported
from nearfit.placement.qrm.sets import Nodes
from nearfit.runtime.metrics import Meters

_Reply = TypeVar("_Reply")

OPTIONS = api.ResourcePluginOptions(with_topology_alignment=True, need_reconcile=True)
_PAUSES_FOR_API_SERVER = (0.01, 0.04, 0.15, 0.3)


class Unknown(NearfitError):
    pass


_CODES: dict[type[Exception], StatusCode] = {
    BadRequest: StatusCode.INVALID_ARGUMENT,
    Unsupported: StatusCode.INVALID_ARGUMENT,
    NoRoom: StatusCode.RESOURCE_EXHAUSTED,
    Unknown: StatusCode.NOT_FOUND,
}


class QrmServicer(Metered):
    resource, codes = MEMORY, _CODES

    def __init__(self, reader: Reader, keeper: Keeper, meters: Meters, pods: NodePods | None) -> None:
        """`pods` is given only if they may also ask for slices."""
        self.meters = meters
        self.last_heard = float("-inf")
        """When a caller last reconciled."""
        self._reader, self._keeper, self._pods = reader, keeper, pods
        self._listed: tuple[Books | None, Nodes, api.GetResourcesAllocationResponse] = (
            None,
            frozenset(),
            api.GetResourcesAllocationResponse(),
        )

    @call
    async def GetResourcePluginOptions(self, message: api.Empty) -> api.ResourcePluginOptions:
        return OPTIONS

    @call
    async def GetTopologyHints(self, message: api.ResourceRequest) -> api.ResourceHintsResponse:
        return await self._hints(api.ResourceHintsResponse, message)

    @call
    async def GetPodTopologyHints(self, message: api.PodResourceRequest) -> api.PodResourceHintsResponse:
        return await self._hints(api.PodResourceHintsResponse, message)

    @call
    async def Allocate(self, message: api.ResourceRequest) -> api.ResourceAllocationResponse:
        return await self._allocate(api.ResourceAllocationResponse, message)

    @call
    async def AllocateForPod(self, message: api.PodResourceRequest) -> api.PodResourceAllocationResponse:
        return await self._allocate(api.PodResourceAllocationResponse, message)

    @call
    async def RemovePod(self, message: api.RemovePodRequest) -> api.RemovePodResponse:
        keeper = self._keeper
        await keeper.later(lambda: keeper.commit(remove(keeper.books, PodUid(message.pod_uid))))
        return api.RemovePodResponse()

    @call
    async def GetResourcesAllocation(
        self, message: api.GetResourcesAllocationRequest
    ) -> api.GetResourcesAllocationResponse:
        self.last_heard = time.monotonic()
        books, forbidden = self._keeper.books, self._keeper.upkeep.forbidden
        if books is not self._listed[0] or forbidden != self._listed[1]:
            self._listed = books, forbidden, replies.all_allocations(books, forbidden)
        return self._listed[2]

    @call
    async def GetTopologyAwareResources(
        self, message: api.GetTopologyAwareResourcesRequest
    ) -> api.GetTopologyAwareResourcesResponse:
        pod, container = PodUid(message.pod_uid), message.container_name
        if not (entry := self._keeper.books.qrm.get(pod, {}).get(container)):
            raise Unknown(f"container {quote(container)} of pod {quote(pod)} has no grant")
        return replies.container_resources(pod, container, entry)

    @call
    async def GetTopologyAwareAllocatableResources(
        self, message: api.GetTopologyAwareAllocatableResourcesRequest
    ) -> api.GetTopologyAwareAllocatableResourcesResponse:
        return replies.node_resources(self._keeper.books)

    @call
    async def PreStartContainer(self, message: api.PreStartContainerRequest) -> api.PreStartContainerResponse:
        return api.PreStartContainerResponse()

    async def _hints(self, kind: type[_Reply], message: Message) -> _Reply:
        read = self._reader.read(message)
        slices = await self._slices_of(read.request)
        return replies.hints_reply(kind, message, read, hints(self._keeper.books, read.request, slices))

    async def _allocate(self, kind: type[_Reply], message: Message) -> _Reply:
        read, keeper = self._reader.read(message), self._keeper

        def decide() -> Outcome:
            outcome = allocate(keeper.books, read.request)
            keeper.commit(outcome.books)
            keeper.upkeep.renew(read.request.pod)
            return outcome

        return replies.allocation_reply(
            kind, message, read, await keeper.later(decide), keeper.upkeep.forbidden
        )

    async def _slices_of(self, request: Request) -> Demand | None:
        """A request tells only of memory. The caller may have heard of the pod a moment before we do."""
        if self._pods is None or not request.speaks_for_pod(self._keeper.books):
            return None
        for pause in _PAUSES_FOR_API_SERVER:
            if self._pods.is_current and not self._pods.get(request.pod):
                await asyncio.sleep(pause)
        pod = self._pods.get(request.pod)
        if pod is None or not any(names.GPU_MEMORY in limits for limits in pod.limits.values()):
            return None
        try:
            asks = tuple(Ask.from_limits(name, limits) for name, limits in pod.limits.items())
            return Demand(request.pod, asks, pod.phases, Wishes.from_annotations(pod.annotations))
        except BadDemand:
            return None  # The device plugin will say what is wrong.
