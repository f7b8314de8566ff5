"""Node objects, cut down to what nearfit writes on them."""

from functools import partial
from typing import NamedTuple

import msgspec

from nearfit.kube.client import NODES, ApiServer
from nearfit.model.names import BOOKS, NODE_LABELS


class _Metadata(msgspec.Struct):
    name: str
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class _NodeInfo(msgspec.Struct, rename="camel"):
    kubelet_version: str = ""


class _Status(msgspec.Struct, rename="camel"):
    node_info: _NodeInfo = msgspec.field(default_factory=_NodeInfo)


class _Node(msgspec.Struct):
    metadata: _Metadata
    status: _Status = msgspec.field(default_factory=_Status)


class NodeMarks(NamedTuple):
    name: str
    labels: dict[str, str]
    annotation: str | None


def read_marks(raw: msgspec.Raw) -> NodeMarks:
    found = msgspec.json.decode(raw, type=_Node).metadata
    labels = {key: found.labels[key] for key in NODE_LABELS if key in found.labels}
    return NodeMarks(found.name, labels, found.annotations.get(BOOKS))


def kubelet_version(server: ApiServer, node: str) -> str:
    """Empty if there is no such node."""
    nodes, _ = server.list_all(NODES, f"metadata.name={node}", partial(msgspec.json.decode, type=_Node))
    return nodes[0].status.node_info.kubelet_version if nodes else ""


def unlabel_all(server: ApiServer) -> list[str]:
    """Returns the nodes that had our labels or annotation."""
    done = [node.name for node in server.list_all(NODES, "", read_marks)[0] if node.labels or node.annotation]
    for name in done:
        metadata = {"labels": dict.fromkeys(NODE_LABELS), "annotations": {BOOKS: None}}
        server.send("patch nodes", f"{NODES}/{name}", {"metadata": metadata})
    return done
