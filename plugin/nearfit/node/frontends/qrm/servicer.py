"""The QRM caller's calls. Those that change nothing read a snapshot, and never wait for the manager."""

import asyncio
import time
from collections.abc import Callable
from typing import TypeVar

from grpc import StatusCode

from nearfit._proto.qrm import api_pb2 as api
from nearfit.kube.pods import NodePods
from nearfit.kubelet.calls import BadRequest, KubeletMetrics, Metered, call
from nearfit.model.allocation import QRM
from nearfit.model.errors import NearfitError, quote
from nearfit.model.request import (
    ContainerRequest,
    InvalidRequest,
    PlacementOptions,
    PodRequest,
    asks_for_slice,
)
from nearfit.model.state import NodeState
from nearfit.model.units import PodUid
from nearfit.node.frontends.qrm import replies
from nearfit.node.frontends.qrm.reconciler import QrmReconciler
from nearfit.node.frontends.qrm.requests import Message, Reader
from nearfit.node.manager.manager import ResourceManager
from nearfit.node.manager.transaction import Transaction
from nearfit.placement.fit import Refusal
from nearfit.placement.qrm.hints import hints
from nearfit.placement.qrm.names import MEMORY
from nearfit.placement.qrm.policy import Outcome, allocate
from nearfit.placement.qrm.request import NoRoom, Request, Unsupported
from nearfit.placement.qrm.sets import Nodes, entries_of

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

    def __init__(
        self,
        reader: Reader,
        manager: ResourceManager,
        reconciler: QrmReconciler,
        metrics: KubeletMetrics,
        pods: NodePods | None,
    ) -> None:
        """`pods` is given only if they may also ask for slices."""
        self.metrics, self._reconciler = metrics, reconciler
        self.last_heard = float("-inf")
        """When a caller last reconciled."""
        self._reader, self._manager, self._pods = reader, manager, pods
        self._listed: tuple[NodeState | None, Nodes, api.GetResourcesAllocationResponse] = (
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
        await self._update(lambda transaction: transaction.release(QRM, [PodUid(message.pod_uid)]))
        return api.RemovePodResponse()

    @call
    async def GetResourcesAllocation(
        self, message: api.GetResourcesAllocationRequest
    ) -> api.GetResourcesAllocationResponse:
        self.last_heard = time.monotonic()
        state, forbidden = self._manager.state, self._reconciler.forbidden
        if state is not self._listed[0] or forbidden != self._listed[1]:
            self._listed = state, forbidden, replies.all_allocations(state, forbidden)
        return self._listed[2]

    @call
    async def GetTopologyAwareResources(
        self, message: api.GetTopologyAwareResourcesRequest
    ) -> api.GetTopologyAwareResourcesResponse:
        pod, container = PodUid(message.pod_uid), message.container_name
        if not (entry := entries_of(self._manager.state, pod).get(container)):
            raise Unknown(f"container {quote(container)} of pod {quote(pod)} has no allocation")
        return replies.container_resources(pod, container, entry)

    @call
    async def GetTopologyAwareAllocatableResources(
        self, message: api.GetTopologyAwareAllocatableResourcesRequest
    ) -> api.GetTopologyAwareAllocatableResourcesResponse:
        return replies.node_resources(self._manager.state)

    @call
    async def PreStartContainer(self, message: api.PreStartContainerRequest) -> api.PreStartContainerResponse:
        return api.PreStartContainerResponse()

    async def _hints(self, kind: type[_Reply], message: Message) -> _Reply:
        read = self._reader.read(message)
        slices = await self._slices_of(read.request)
        return replies.hints_reply(kind, message, read, hints(self._manager.state, read.request, slices))

    async def _allocate(self, kind: type[_Reply], message: Message) -> _Reply:
        read = self._reader.read(message)

        def decide(transaction: Transaction) -> tuple[Outcome, NodeState]:
            outcome = allocate(transaction.state, read.request)
            if outcome.allocation and isinstance(adopted := transaction.adopt(outcome.allocation), Refusal):
                raise NoRoom(adopted.reason)
            self._reconciler.renew(read.request.pod)
            return outcome, transaction.state

        outcome, state = await self._update(decide)
        return replies.allocation_reply(kind, message, read, outcome, state, self._reconciler.forbidden)

    async def _update(self, change: Callable[[Transaction], _Reply]) -> _Reply:
        return await self._manager.call(lambda: self._manager.update(change))

    async def _slices_of(self, request: Request) -> PodRequest | None:
        """The pod's request for slices, from the API server, which may hear of it after the caller does."""
        if self._pods is None or not request.holds_pod_charge(self._manager.state):
            return None
        for pause in _PAUSES_FOR_API_SERVER:
            if self._pods.is_current and not self._pods.get(request.pod):
                await asyncio.sleep(pause)
        pod = self._pods.get(request.pod)
        if pod is None or not any(map(asks_for_slice, pod.limits.values())):
            return None
        try:
            containers = tuple(
                ContainerRequest.from_limits(name, limits) for name, limits in pod.limits.items()
            )
            return PodRequest(
                request.pod,
                containers,
                pod.concurrency_groups,
                PlacementOptions.from_annotations(pod.annotations),
            )
        except InvalidRequest:
            return None  # The device plugin will say what is wrong.
