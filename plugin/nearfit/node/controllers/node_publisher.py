"""Keeps our labels and the published state on this node's own object."""

import threading
import time
from collections.abc import Iterable, Mapping
from functools import partial
from operator import attrgetter
from typing import Any

from nearfit.formats.annotation import RENEW_SECONDS, encode
from nearfit.kube.client import NODES, ApiServer
from nearfit.kube.informer import Informer
from nearfit.kube.nodes import NodeMarks, read_marks
from nearfit.model.errors import NearfitError
from nearfit.model.labels import node_labels
from nearfit.model.names import BOOKS, NODE_LABELS
from nearfit.model.state import NodeState
from nearfit.node.manager.protocols import Observer
from nearfit.runtime.tasks import TaskRunner

_SHORTEST_PAUSE = 1.0
# Write after the placement that woke us has ended, because the HTTP call competes with it for the GIL.
_AFTER_THE_REPLY = 0.01
_LONGEST_PAUSE = 60.0


class NodePublisher(Observer):
    """It watches the node object, so that it writes only when something differs, and soon after it does."""

    def __init__(self, server: ApiServer, node: str, *, labels: bool, annotation: bool) -> None:
        self._server, self._node = server, node
        self._writes_labels, self._writes_annotation = labels, annotation
        self._informer: Informer[str, NodeMarks] = Informer(
            server,
            NODES,
            read_marks,
            attrgetter("name"),
            field_selector=f"metadata.name={node}",
            on_change=self._on_change,
        )
        self._labels: Mapping[str, str] | None = None
        """With None, the labels stay as they are."""
        self._labelled: object = None
        self._state: NodeState | None = None
        self._seen: NodeMarks | None = None
        self._published_at = 0.0
        self._wake = threading.Event()
        self._failure = ""

    def start(self, tasks: TaskRunner) -> None:
        self._informer.start(tasks)
        tasks.on_stop(self._wake.set)
        tasks.start("node publisher", partial(self._run, tasks))

    def on_state(self, state: NodeState) -> None:
        if self._writes_annotation and state is not self._state:
            self._state = state
            self._wake.set()
        if self._writes_labels and state.machine is not self._labelled:
            self._labelled, self._labels = state.machine, node_labels(state.machine)
            self._wake.set()

    def warnings(self) -> Iterable[str]:
        if cause := self._informer.error or self._failure:
            yield (
                f"The node's labels and its {BOOKS} annotation cannot be written: {cause}. "
                "Fix that, or turn off --node-labels and --publish-books."
            )

    def _on_change(self, node: NodeMarks, deleted: bool) -> None:
        if (seen := None if deleted else node) != self._seen:
            self._seen = seen
            self._wake.set()

    def _changes(self, seen: NodeMarks) -> dict[str, Any]:
        labels, state, now, changes = self._labels, self._state, time.time(), dict[str, Any]()
        if labels is not None and labels != seen.labels:
            changes["labels"] = {key: labels.get(key) for key in NODE_LABELS}
        if state and (
            abs(now - self._published_at) > RENEW_SECONDS
            or encode(state, self._published_at) != seen.annotation
        ):
            self._published_at = now
            changes["annotations"] = {BOOKS: encode(state, now)}
        return changes

    def _run(self, tasks: TaskRunner) -> None:
        pause = _SHORTEST_PAUSE
        while tasks.is_running:
            self._wake.wait(RENEW_SECONDS / 4)
            if not tasks.sleep(_AFTER_THE_REPLY):
                return
            self._wake.clear()
            seen, failure = self._seen, ""
            if seen and (changes := self._changes(seen)):
                try:
                    self._server.send("patch nodes", f"{NODES}/{self._node}", {"metadata": changes})
                except NearfitError as error:
                    self._failure = failure = str(error)
                    self._wake.set()
                # It pauses after a success too: changes then share a write, and another writer may undo ours.
                tasks.sleep(pause := min(2 * pause, _LONGEST_PAUSE) if failure else _SHORTEST_PAUSE)
            self._failure = failure
