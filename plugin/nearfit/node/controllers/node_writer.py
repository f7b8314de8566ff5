"""The loop of a controller that keeps one part of the node's object as it wants it."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import ClassVar, Generic, TypeVar

from nearfit.kube.client import Unprocessable
from nearfit.kube.nodes import NodeMarks
from nearfit.model.errors import NearfitError
from nearfit.node.controllers.node_watch import NodeWatch
from nearfit.node.controllers.write_pacer import WritePacer
from nearfit.runtime.tasks import TaskRunner

_Part = TypeVar("_Part")
Write = Callable[[], object]

_ECHO_SECONDS = 1.0
_RECHECK_SECONDS = 30.0


class NodeWriter(ABC, Generic[_Part]):
    """It writes only when the watch shows a difference, and soon after it does."""

    task_name: ClassVar[str]
    burst: ClassVar[int]
    lead_time: ClassVar[float] = 0
    """How long it waits after it is woken, before it looks for a difference."""

    def __init__(self, watch: NodeWatch) -> None:
        self.failure = ""
        """Why the last write failed, for as long as it is still needed."""
        self._server, self._node = watch.server, watch.name
        self._seen: _Part | None = None
        self._wake, self._echo = threading.Event(), threading.Event()
        watch.subscribers.append(self._on_node)

    @abstractmethod
    def _part_of(self, node: NodeMarks) -> _Part:
        """What this controller looks after. No other change to the node wakes it."""

    @abstractmethod
    def _goal(self) -> object:
        """A value that stays equal for as long as the controller wants the same."""

    @abstractmethod
    def _needed_write(self, seen: _Part) -> Write | None:
        """None if the node is as it should be. It runs on the controller's own thread."""

    def start(self, tasks: TaskRunner) -> None:
        tasks.on_stop(self._wake.set)
        tasks.on_stop(self._echo.set)
        tasks.start(self.task_name, partial(self._run, tasks))

    def _on_node(self, node: NodeMarks | None) -> None:
        if (seen := self._part_of(node) if node else None) != self._seen:
            self._seen = seen
            self._echo.set()
            self._wake.set()

    def _run(self, tasks: TaskRunner) -> None:
        pacer, goal, timeout = WritePacer(self.burst), None, 0.0
        while tasks.is_running:
            self._wake.wait(timeout)
            if not tasks.sleep(self.lead_time):
                return
            self._wake.clear()
            self._echo.clear()
            if (current := self._goal()) != goal:
                goal = current
                pacer.on_new_goal()
            if timeout := pacer.delay(time.monotonic()):
                continue
            if (seen := self._seen) is not None and (write := self._needed_write(seen)):
                self._attempt(write, pacer)
            else:
                self.failure, timeout = "", _RECHECK_SECONDS

    def _attempt(self, write: Write, pacer: WritePacer) -> None:
        try:
            write()
        except NearfitError as error:
            # A conditional write is refused if the node has changed meanwhile, which is no fault.
            was_overtaken = isinstance(error, Unprocessable) and self._echo.wait(_ECHO_SECONDS)
            self.failure = "" if was_overtaken else str(error)
        else:
            self.failure = ""
            # Until the watch shows the write, the node would seem to need it again.
            self._echo.wait(_ECHO_SECONDS)
        pacer.on_write(time.monotonic(), failed=bool(self.failure))
