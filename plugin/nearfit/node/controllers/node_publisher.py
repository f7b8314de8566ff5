"""What we write on node objects: our labels, and the books."""

import threading
import time
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import msgspec

from nearfit.formats.annotation import RENEW_SECONDS, encode
from nearfit.kube.client import NODES, ApiServer, Reflector
from nearfit.model.errors import NearfitError
from nearfit.model.names import BOOKS, NODE_LABELS
from nearfit.model.state import NodeState

_SHORTEST_PAUSE = 1.0
# Write after the placement that woke us has ended, because the HTTP call competes with it for the GIL.
_AFTER_THE_REPLY = 0.01
_LONGEST_PAUSE = 60.0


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


class _Ours(NamedTuple):
    name: str
    labels: dict[str, str]
    state: str | None


def _ours(raw: msgspec.Raw) -> _Ours:
    found = msgspec.json.decode(raw, type=_Node).metadata
    labels = {key: found.labels[key] for key in NODE_LABELS if key in found.labels}
    return _Ours(found.name, labels, found.annotations.get(BOOKS))


def kubelet_version(server: ApiServer, node: str) -> str:
    """Empty if there is no such node."""
    nodes, _ = server.list_all(NODES, f"metadata.name={node}", partial(msgspec.json.decode, type=_Node))
    return nodes[0].status.node_info.kubelet_version if nodes else ""


def unlabel_all(server: ApiServer) -> list[str]:
    """Returns the nodes that had our labels or books."""
    done = [node.name for node in server.list_all(NODES, "", _ours)[0] if node.labels or node.state]
    for name in done:
        metadata = {"labels": dict.fromkeys(NODE_LABELS), "annotations": {BOOKS: None}}
        server.send("patch nodes", f"{NODES}/{name}", {"metadata": metadata})
    return done


class NodePublisher:
    """Watches the node, so that it writes only when something differs and soon after it does."""

    def __init__(self, server: ApiServer, node: str) -> None:
        self._server, self._node = server, node
        self._reflector = Reflector(
            server, NODES, f"metadata.name={node}", _ours, self._on_list, self._on_change
        )
        self._labels: Mapping[str, str] | None = None
        self._state: NodeState | None = None
        self._seen: _Ours | None = None
        self._published_at = 0.0
        self._wake = threading.Event()
        self._failure = ""

    def start(self) -> None:
        self._reflector.start()
        threading.Thread(target=self._run, name="own node", daemon=True).start()

    def label(self, labels: Mapping[str, str] | None) -> None:
        """With None, they stay as they are."""
        if labels != self._labels:
            self._labels = labels
            self._wake.set()

    def publish(self, state: NodeState) -> None:
        if state is not self._state:
            self._state = state
            self._wake.set()

    @property
    def trouble(self) -> str:
        cause = self._reflector.error or self._failure
        return cause and (
            f"The node's labels and books cannot be written: {cause}. "
            "Mend that, or turn off --node-labels and --publish-books."
        )

    def _on_list(self, items: list[_Ours]) -> None:
        if (seen := items[0] if items else None) != self._seen:
            self._seen = seen
            self._wake.set()

    def _on_change(self, node: _Ours, deleted: bool) -> None:
        self._on_list([] if deleted else [node])

    def _changes(self, seen: _Ours) -> dict[str, Any]:
        labels, state, now, changes = self._labels, self._state, time.time(), dict[str, Any]()
        if labels is not None and labels != seen.labels:
            changes["labels"] = {key: labels.get(key) for key in NODE_LABELS}
        if state and (
            abs(now - self._published_at) > RENEW_SECONDS or encode(state, self._published_at) != seen.state
        ):
            self._published_at = now
            changes["annotations"] = {BOOKS: encode(state, now)}
        return changes

    def _run(self) -> None:
        pause = _SHORTEST_PAUSE
        while True:
            self._wake.wait(RENEW_SECONDS / 4)
            time.sleep(_AFTER_THE_REPLY)
            self._wake.clear()
            seen, failure = self._seen, ""
            if seen and (changes := self._changes(seen)):
                try:
                    self._server.send("patch nodes", f"{NODES}/{self._node}", {"metadata": changes})
                except NearfitError as error:
                    self._failure = failure = str(error)
                    self._wake.set()
                # Also after a success: changes then share a write, and something else may keep undoing it.
                time.sleep(pause := min(2 * pause, _LONGEST_PAUSE) if failure else _SHORTEST_PAUSE)
            self._failure = failure
