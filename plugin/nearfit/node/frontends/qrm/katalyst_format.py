"""The shape of Katalyst's memory_plugin_state, and its checksum.

That is FNV-1a over a dump of Go's structs, type names and all, and not over the JSON. So only known
layouts can be verified: v0.5.13's, with `numa_headroom` from v0.5.16 and `pre_occ_pod_entries` from v0.5.34.
"""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, UnsetType

from nearfit.config.knobs import KnobInfo
from nearfit.model.errors import NearfitError
from nearfit.model.units import parse_id_list

_Amount = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
_NodeId = Annotated[int, msgspec.Meta(ge=0, le=99_999)]


class Allocation(msgspec.Struct):
    pod_uid: str = ""
    pod_namespace: str = ""
    pod_name: str = ""
    container_name: str = ""
    container_type: str = ""
    container_index: int = 0
    owner_pool_name: str = ""
    pod_role: str = ""
    pod_type: str = ""
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None
    qos_level: str = msgspec.field(name="qosLevel", default="")
    aggregated_quantity: _Amount = 0
    numa_allocation_result: str = "nil"
    topology_aware_allocations: dict[_NodeId, _Amount] | None = None
    extra_control_knob_info: dict[str, KnobInfo] | None = None


Containers = dict[str, Allocation | None]
_Pods = dict[str, Containers | None]


class _Node(msgspec.Struct):
    total: int = 0
    reserved: int = msgspec.field(name="systemReserved", default=0)
    allocatable: int = 0
    allocated: int = msgspec.field(name="Allocated", default=0)
    free: int = 0
    pod_entries: _Pods | None = None
    pre_occ_pod_entries: _Pods | UnsetType | None = UNSET


class State(msgspec.Struct):
    policy: str = msgspec.field(name="policyName")
    pod_resource_entries: dict[str, _Pods | None] | None
    machine: dict[str, dict[int, _Node | None] | None] | None = msgspec.field(name="machineState", default={})
    numa_headroom: dict[int, int] | UnsetType | None = UNSET
    socket_topology: dict[int, str] | None = {}
    checksum: int = 0


def decode(content: bytes) -> State:
    try:
        return msgspec.json.decode(content, type=State)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise NearfitError(" ".join(str(error).split())[:200]) from None


def nodes(allocation: Allocation) -> frozenset[int] | None:
    text = allocation.numa_allocation_result
    return None if text == "nil" else parse_id_list(text)


def checksum(state: State) -> int:
    value = 2166136261
    for byte in _dump(state).encode():
        value = (value ^ byte) * 16777619 & 0xFFFFFFFF
    return value


def _struct(*fields: tuple[str, str, object]) -> str:
    """Each field has a name, a type and a value. The value is UNSET if this layout lacks the field."""
    return (
        "{" + " ".join(f"{name}:({kind}){value}" for name, kind, value in fields if value is not UNSET) + "}"
    )


def _map(found: Mapping[Any, Any] | UnsetType | None, dump: Callable[[Any], str] = str) -> object:
    if found is None or found is UNSET:
        return "<nil>" if found is None else UNSET
    return (
        "map["
        + " ".join(f"{key}:{'<nil>' if found[key] is None else dump(found[key])}" for key in sorted(found))
        + "]"
    )


def _dump(state: State) -> str:
    return "(*state.MemoryPluginCheckpoint)" + _struct(
        ("PolicyName", "string", state.policy),
        (
            "MachineState",
            "state.NUMANodeResourcesMap",
            _map(state.machine, lambda found: str(_map(found, _node))),
        ),
        ("NUMAHeadroom", "map[int]int64", _map(state.numa_headroom)),
        (
            "PodResourceEntries",
            "state.PodResourceEntries",
            _map(state.pod_resource_entries, lambda found: str(_pods(found))),
        ),
        ("SocketTopology", "map[int]string", _map(state.socket_topology)),
        ("Checksum", "checksum.Checksum", 0),
    )


def _node(node: _Node) -> str:
    sizes = {
        "TotalMemSize": node.total,
        "SystemReserved": node.reserved,
        "Allocatable": node.allocatable,
        "Allocated": node.allocated,
        "Free": node.free,
    }
    return "<*>" + _struct(
        *((name, "uint64", size) for name, size in sizes.items()),
        ("PodEntries", "state.PodEntries", _pods(node.pod_entries)),
        ("PreOccPodEntries", "state.PodEntries", _pods(node.pre_occ_pod_entries)),
    )


def _pods(pods: _Pods | UnsetType | None) -> object:
    return _map(pods, lambda containers: str(_map(containers, _allocation)))


def _allocation(found: Allocation) -> str:
    meta = _struct(
        ("PodUid", "string", found.pod_uid),
        ("PodNamespace", "string", found.pod_namespace),
        ("PodName", "string", found.pod_name),
        ("ContainerName", "string", found.container_name),
        ("ContainerType", "string", found.container_type),
        ("ContainerIndex", "uint64", found.container_index),
        ("OwnerPoolName", "string", found.owner_pool_name),
        ("PodRole", "string", found.pod_role),
        ("PodType", "string", found.pod_type),
        ("Labels", "map[string]string", _map(found.labels)),
        ("Annotations", "map[string]string", _map(found.annotations)),
        ("QoSLevel", "string", found.qos_level),
    )
    ids = nodes(found)
    members = _map(None if ids is None else dict.fromkeys(ids, "{}"))
    cpu_set = _struct(
        ("Initialed", "bool", str(ids is not None).lower()), ("elems", "map[int]struct {}", members)
    )
    return "<*>" + _struct(
        ("AllocationMeta", "commonstate.AllocationMeta", meta),
        ("AggregatedQuantity", "uint64", found.aggregated_quantity),
        ("NumaAllocationResult", "machine.CPUSet", cpu_set),
        ("TopologyAwareAllocations", "map[int]uint64", _map(found.topology_aware_allocations)),
        (
            "ExtraControlKnobInfo",
            "map[string]commonstate.ControlKnobInfo",
            _map(found.extra_control_knob_info, _knob),
        ),
    )


def _knob(info: KnobInfo) -> str:
    return _struct(
        ("ControlKnobValue", "string", info.control_knob_value),
        ("CgroupVersionToIfaceName", "map[string]string", _map(info.cgroup_version_to_iface_name)),
        ("CgroupSubsysName", "string", info.cgroup_subsys_name),
        ("OciPropertyName", "string", info.oci_property_name),
    )
