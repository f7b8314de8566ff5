"""Katalyst's own behaviour, from our own cases and any public ones, over a real socket."""

import json
from pathlib import Path

import grpc
import pytest
from google.protobuf.json_format import ParseDict

from nearfit._proto.qrm import api_pb2 as api
from tests.support import qrm_cases
from tests.support.node import GIB
from tests.support.qrm import lay_out, serve

SHARED = Path(__file__).parents[3] / "shared/reference/cases"
PUBLIC = json.loads((SHARED / "qrm-memory.json").read_text())["cases"] if SHARED.exists() else []


def as_katalyst_state(stored):
    pods = {}
    for found in stored:
        names = {"cpuset_mems": "numa_allocation_result", "per_numa": "topology_aware_allocations"}
        entry = {names.get(key, key): value for key, value in found.items()}
        pods.setdefault(found["pod_uid"], {})[found["container_name"]] = entry
    return json.dumps({"policyName": "dynamic", "pod_resource_entries": {"memory": pods}})


def memory_of(allocation):
    info = allocation.resource_allocation["memory"]
    return {"cpuset_mems": info.allocation_result, "allocated_quantity": info.allocated_quantity}


def observe(rpc, reply):
    match rpc:
        case "GetTopologyHints":
            found = reply.resource_hints["memory"].hints if "memory" in reply.resource_hints else None
            return {"hints": found and [{"nodes": list(h.nodes), "preferred": h.preferred} for h in found]}
        case "Allocate":
            seen = {
                "no_result": not reply.HasField("allocation_result"),
                "annotations": dict(reply.annotations),
            }
            name = reply.allocation_result.resource_allocation["memory"].oci_property_name
            return seen | memory_of(reply.allocation_result) | {"oci_property_name": name}
        case "GetResourcesAllocation":
            pods = reply.pod_resources.items()
            return {
                "containers": {
                    f"{p}/{c}": memory_of(a) for p, some in pods for c, a in some.container_resources.items()
                }
            }
        case "GetTopologyAwareResources":
            held = reply.container_topology_aware_resources.allocated_resources["memory"]
            by_node = {str(each.node): each.resource_value for each in held.topology_aware_quantity_list}
            return {"aggregated_quantity": held.aggregated_quantity, "per_numa": by_node}
        case "GetTopologyAwareAllocatableResources":
            found, seen = reply.allocatable_resources["memory"], {}
            for kind in ("allocatable", "capacity"):
                seen[kind] = [
                    each.resource_value for each in getattr(found, f"topology_aware_{kind}_quantity_list")
                ]
                assert getattr(found, f"aggregated_{kind}_quantity") == sum(seen[kind])
            return seen
    return {}


@pytest.mark.parametrize("case", [*qrm_cases.CASES, *PUBLIC], ids=lambda case: case["name"])
def test_case(rig, tmp_path, case):
    machine, config = case["machine"], case.get("config", {})
    lay_out(rig, [size / GIB for size in machine["numa_bytes"]], machine["socket_of_numa"])
    (tmp_path / "state").write_text(as_katalyst_state(case.get("stored", [])))
    caller = serve(
        rig,
        reserved_memory=",".join(f"{node}={size}" for node, size in enumerate(machine["reserved_bytes"])),
        qrm_debug_annotations=",".join(config.get("debug_annotation_keys", [])),
        qrm_enhancement_defaults=",".join(map("=".join, config.get("enhancement_defaults", {}).items())),
        katalyst_state=tmp_path / "state",
        skip_memory_state_corruption="true",
    )
    for step in case["steps"]:
        method = api.DESCRIPTOR.services_by_name["ResourcePlugin"].methods_by_name[step["rpc"]]
        message, expected = ParseDict(step["request"], getattr(api, method.input_type.name)()), step["expect"]
        try:
            seen = observe(step["rpc"], getattr(caller.stub, step["rpc"])(message, timeout=10))
        except grpc.RpcError as error:
            assert expected == {"error": True} and error.details().startswith("nearfit: "), (step, error)
            continue
        expected = ({"oci_property_name": "CpusetMems"} if "cpuset_mems" in expected else {}) | expected
        assert {key: seen.get(key) for key in expected} == expected, step


@pytest.mark.skipif(not SHARED.exists(), reason="the public cases in ../shared are not here")
def test_the_public_checkpoint_is_imported(rig):
    caller = serve(rig, katalyst_state=SHARED / "katalyst-checkpoint.json")
    assert caller.reconcile() == {"pod-a/main": ("0", 7), "pod-b/main": ("1-3", 1)}
