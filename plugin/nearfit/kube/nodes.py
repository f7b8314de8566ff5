"""Node objects, cut down to what nearfit reads and writes on them."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import msgspec

from nearfit.kube.client import JSON_PATCH, NODES, STRATEGIC_PATCH, ApiServer
from nearfit.model.names import BOOKS, CORDONED_GPUS, GPUS_HEALTHY, NODE_LABELS

_PATCH_STATUS = "patch nodes/status"


class _Metadata(msgspec.Struct):
    name: str
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class _NodeInfo(msgspec.Struct, rename="camel"):
    kubelet_version: str = ""


class Condition(msgspec.Struct, rename="camel", frozen=True):
    type: str
    status: str = ""
    reason: str = ""
    message: str = ""
    last_transition_time: str | None = None


class _Status(msgspec.Struct, rename="camel"):
    node_info: _NodeInfo = msgspec.field(default_factory=_NodeInfo)
    conditions: list[Condition] = []
    allocatable: dict[str, str] = {}


class _Node(msgspec.Struct):
    metadata: _Metadata
    status: _Status = msgspec.field(default_factory=_Status)


class NodeMarks(NamedTuple):
    name: str
    labels: dict[str, str]
    annotation: str | None
    cordons: str
    condition: Condition | None
    allocatable: dict[str, str]


def read_marks(raw: msgspec.Raw) -> NodeMarks:
    node = msgspec.json.decode(raw, type=_Node)
    found, status = node.metadata, node.status
    labels = {key: found.labels[key] for key in NODE_LABELS if key in found.labels}
    return NodeMarks(
        found.name,
        labels,
        found.annotations.get(BOOKS),
        found.annotations.get(CORDONED_GPUS, ""),
        next((condition for condition in status.conditions if condition.type == GPUS_HEALTHY), None),
        status.allocatable,
    )


def set_condition(server: ApiServer, node: str, condition: Condition, now: str) -> None:
    _patch_condition(server, node, msgspec.to_builtins(condition) | {"lastHeartbeatTime": now})


def _patch_condition(server: ApiServer, node: str, entry: Mapping[str, str]) -> None:
    """A strategic merge patch matches conditions by their type, so it leaves the others alone."""
    server.send(_PATCH_STATUS, f"{NODES}/{node}/status", {"status": {"conditions": [entry]}}, STRATEGIC_PATCH)


def replace_allocatable(
    server: ApiServer, node: str, seen: Mapping[str, str], counts: Mapping[str, int]
) -> None:
    """It fails if a count is no longer as it was seen, so it cannot raise one that has just fallen."""
    steps = []
    for resource, count in counts.items():
        path = f"/status/allocatable/{resource.replace('/', '~1')}"
        steps.append({"op": "test", "path": path, "value": seen[resource]})
        steps.append({"op": "replace", "path": path, "value": str(count)})
    server.send(_PATCH_STATUS, f"{NODES}/{node}/status", steps, JSON_PATCH)


def kubelet_version(server: ApiServer, node: str) -> str:
    """Empty if there is no such node."""
    nodes, _ = server.list_all(NODES, f"metadata.name={node}", partial(msgspec.json.decode, type=_Node))
    return nodes[0].status.node_info.kubelet_version if nodes else ""


def unlabel_all(server: ApiServer) -> list[str]:
    """Returns the nodes that had our labels, annotation or condition. The operator's cordons stay."""
    nodes, _ = server.list_all(NODES, "", read_marks)
    labelled = [node.name for node in nodes if node.labels or node.annotation]
    for name in labelled:
        metadata = {"labels": dict.fromkeys(NODE_LABELS), "annotations": {BOOKS: None}}
        server.send("patch nodes", f"{NODES}/{name}", {"metadata": metadata})
    with_condition = [node.name for node in nodes if node.condition]
    for name in with_condition:
        _patch_condition(server, name, {"type": GPUS_HEALTHY, "$patch": "delete"})
    return sorted({*labelled, *with_condition})
