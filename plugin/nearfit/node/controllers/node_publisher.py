"""Keeps our labels and the published state on this node's own object."""

import time
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from nearfit.formats.annotation import RENEW_SECONDS, encode
from nearfit.kube.client import NODES
from nearfit.kube.nodes import NodeMarks
from nearfit.model.labels import node_labels
from nearfit.model.names import BOOKS, NODE_LABELS
from nearfit.model.state import NodeState
from nearfit.node.controllers.node_watch import NodeWatch
from nearfit.node.controllers.node_writer import NodeWriter, Write
from nearfit.node.manager.protocols import Observer


class _Metadata(NamedTuple):
    labels: Mapping[str, str]
    annotation: str | None


class NodePublisher(NodeWriter[_Metadata], Observer):
    task_name = "node publisher"
    burst = 5
    # Write after the placement that woke us has ended, because the HTTP call competes with it for the GIL.
    lead_time = 0.01

    def __init__(self, watch: NodeWatch, *, labels: bool, annotation: bool) -> None:
        super().__init__(watch)
        self._writes_labels, self._writes_annotation = labels, annotation
        self._labels: Mapping[str, str] | None = None
        """With None, the labels stay as they are."""
        self._labelled: object = None
        self._state: NodeState | None = None
        self._published_at = 0.0

    def on_state(self, state: NodeState) -> None:
        if self._writes_annotation and state is not self._state:
            self._state = state
            self._wake.set()
        if self._writes_labels and state.machine is not self._labelled:
            self._labelled, self._labels = state.machine, node_labels(state.machine)
            self._wake.set()

    def warnings(self) -> Iterable[str]:
        if cause := self.failure:
            yield (
                f"The node's labels and its {BOOKS} annotation cannot be written: {cause}. "
                "Fix that, or turn off --node-labels and --publish-books."
            )

    def _part_of(self, node: NodeMarks) -> _Metadata:
        return _Metadata(node.labels, node.annotation)

    def _goal(self) -> object:
        return self._labels, self._state

    def _needed_write(self, seen: _Metadata) -> Write | None:
        labels, state = self._labels, self._state
        if labels == seen.labels:
            labels = None
        is_fresh = abs(time.time() - self._published_at) <= RENEW_SECONDS
        if state and is_fresh and encode(state, self._published_at) == seen.annotation:
            state = None
        return partial(self._write, labels, state) if labels is not None or state else None

    def _write(self, labels: Mapping[str, str] | None, state: NodeState | None) -> None:
        changes: dict[str, Any] = {}
        if labels is not None:
            changes["labels"] = {key: labels.get(key) for key in NODE_LABELS}
        if state:
            self._published_at = time.time()
            changes["annotations"] = {BOOKS: encode(state, self._published_at)}
        self._server.send("patch nodes", f"{NODES}/{self._node}", {"metadata": changes})
