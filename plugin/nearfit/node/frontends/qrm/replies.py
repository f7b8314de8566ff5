"""Turns the node's state into replies for QRM's caller."""

from typing import Any, TypeVar

from nearfit._proto.qrm import api_pb2 as api
from nearfit.model.allocation import QRM
from nearfit.model.qrm import Entry, Role
from nearfit.model.state import NodeState
from nearfit.model.units import NumaId, PodUid, as_ranges
from nearfit.node.frontends.qrm.requests import Message, Read
from nearfit.placement.qrm import sets
from nearfit.placement.qrm.hints import Hints
from nearfit.placement.qrm.names import MEMORY
from nearfit.placement.qrm.policy import Outcome

_Reply = TypeVar("_Reply")

_POD_FIELDS = ("pod_uid", "pod_namespace", "pod_name", "pod_role", "pod_type")
_CONTAINER_FIELDS = (*_POD_FIELDS, "container_name", "container_type", "container_index", "native_qos_class")


def _echo(kind: Any, message: Message, read: Read) -> Any:
    fields = _CONTAINER_FIELDS if isinstance(message, api.ResourceRequest) else _POD_FIELDS
    identity = {name: getattr(message, name) for name in fields}
    return kind(**identity, resource_name=MEMORY, labels=read.labels, annotations=read.annotations)


def hints_reply(kind: type[_Reply], message: Message, read: Read, hints: Hints | None) -> _Reply:
    reply = _echo(kind, message, read)
    # Merely reading a protobuf map's entry would create it, and an empty one means that nothing fits.
    if hints:
        add = reply.resource_hints[MEMORY].hints.add
        for nodes in hints.sets:
            add(nodes=nodes, preferred=len(nodes) == hints.preferred_size)
    return reply  # type: ignore[no-any-return]


def allocation_reply(
    kind: type[_Reply],
    message: Message,
    read: Read,
    outcome: Outcome,
    state: NodeState,
    forbidden: sets.Nodes,
) -> _Reply:
    reply, request = _echo(kind, message, read), read.request
    if request.debug and request.entry.role is not Role.INIT:
        reply.allocation_result.resource_allocation[MEMORY].is_scalar_resource = True
    elif outcome.entry:
        info = reply.allocation_result.resource_allocation[MEMORY]
        _describe(info, outcome.entry, sets.Sets(state).cpuset(request.pod, outcome.entry, forbidden))
        if outcome.is_new and message.HasField("hint"):
            info.resource_hints.hints.append(message.hint)
    return reply  # type: ignore[no-any-return]


def _describe(info: api.ResourceAllocationInfo, entry: Entry, nodes: sets.Nodes) -> None:
    info.oci_property_name, info.allocation_result = "CpusetMems", as_ranges(nodes)
    info.is_scalar_resource, info.allocated_quantity = True, entry.quantity
    for node, size in entry.charges.items():
        info.topology_assignments[node] = size


def all_allocations(state: NodeState, forbidden: sets.Nodes) -> api.GetResourcesAllocationResponse:
    reply, now = api.GetResourcesAllocationResponse(), sets.Sets(state)
    for pod, allocation in state.of(QRM).items():
        for container, entry in allocation.qrm.items():
            found = reply.pod_resources[pod].container_resources[container].resource_allocation
            for name, knob in entry.knobs.items():
                if knob.oci_property and name != MEMORY:
                    found[name].oci_property_name, found[name].allocation_result = (
                        knob.oci_property,
                        knob.value,
                    )
            _describe(found[MEMORY], entry, now.cpuset(pod, entry, forbidden))
    return reply


def _by_node(sizes: dict[NumaId, int]) -> list[api.TopologyAwareQuantity]:
    return [api.TopologyAwareQuantity(node=node, resource_value=size) for node, size in sorted(sizes.items())]


def container_resources(pod: PodUid, container: str, entry: Entry) -> api.GetTopologyAwareResourcesResponse:
    quantity, charges = 0 if entry.role is Role.SIDECAR else entry.quantity, _by_node(entry.charges)
    held = api.TopologyAwareResource(
        is_scalar_resource=True,
        aggregated_quantity=quantity,
        original_aggregated_quantity=quantity,
        topology_aware_quantity_list=charges,
        original_topology_aware_quantity_list=charges,
    )
    return api.GetTopologyAwareResourcesResponse(
        pod_uid=pod,
        pod_name=entry.pod_name,
        pod_namespace=entry.namespace,
        container_topology_aware_resources=api.ContainerTopologyAwareResources(
            container_name=container, allocated_resources={MEMORY: held}
        ),
    )


def node_resources(state: NodeState) -> api.GetTopologyAwareAllocatableResourcesResponse:
    allocatable = sets.allocatable(state)
    capacity = {node: state.machine.node[node].total for node in allocatable}
    offered = api.AllocatableTopologyAwareResource(
        is_scalar_resource=True,
        aggregated_allocatable_quantity=sum(allocatable.values()),
        topology_aware_allocatable_quantity_list=_by_node(allocatable),
        aggregated_capacity_quantity=sum(capacity.values()),
        topology_aware_capacity_quantity_list=_by_node(capacity),
    )
    return api.GetTopologyAwareAllocatableResourcesResponse(allocatable_resources={MEMORY: offered})
