"""The event recorder. Events are queued, so whoever records one never waits for the API server."""

import contextlib
import logging
import queue
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter

from nearfit.kube.client import ApiServer, Rejected
from nearfit.kube.objects import ObjectRef
from nearfit.model.errors import NearfitError
from nearfit.runtime.tasks import TaskRunner

log = logging.getLogger(__name__)

MOST_QUEUED = 1000
_LONGEST_MESSAGE = 1024
_LONGEST_PAUSE = 30.0
# Post events after placement, because the HTTP call competes with it for the GIL.
_AFTER_THE_REPLY = 0.05

Lookup = Callable[[], ObjectRef | None]
"""Finds the object when its event is posted. None drops the event, and a NearfitError delays it."""


class Event(NamedTuple):
    reason: str
    message: str
    warning: bool = True


class _Queued(NamedTuple):
    about: ObjectRef | Lookup
    event: Event
    host: str
    time: datetime


class EventRecorder:
    def __init__(
        self,
        server: ApiServer,
        registry: CollectorRegistry | None = None,
        *,
        most_queued: int = MOST_QUEUED,
        retries: bool = True,
    ) -> None:
        """Events are posted in order, so with `retries` one that keeps failing holds up all the others."""
        self._server, self._retries = server, retries
        self._queue: queue.Queue[_Queued | None] = queue.Queue(most_queued)
        self._failure = ""
        self._dropped = Counter(
            "nearfit_events_dropped", "Events that were rejected, or found the queue full.", registry=registry
        )

    def start(self, tasks: TaskRunner) -> None:
        tasks.on_stop(self._wake)
        tasks.start("events", partial(self._run, tasks))

    def record(self, about: ObjectRef | Lookup, event: Event, host: str = "") -> None:
        """`host` is the node that the event names as its source."""
        try:
            self._queue.put_nowait(_Queued(about, event, host, datetime.now(UTC)))
        except queue.Full:
            self._dropped.inc()

    def _wake(self) -> None:
        with contextlib.suppress(queue.Full):
            self._queue.put_nowait(None)

    def _run(self, tasks: TaskRunner) -> None:
        while tasks.is_running:
            was_idle, queued, pause = self._queue.empty(), self._queue.get(), 0.1
            if was_idle:
                tasks.sleep(_AFTER_THE_REPLY)
            while queued and not self._deliver(queued) and tasks.is_running:
                tasks.sleep(pause := min(2 * pause, _LONGEST_PAUSE))

    def _deliver(self, queued: _Queued) -> bool:
        """Returns False if the event should be tried again."""
        try:
            about = queued.about if isinstance(queued.about, ObjectRef) else queued.about()
        except NearfitError:
            return False
        try:
            if about:
                self._post(about, queued)
        except NearfitError as error:
            if str(error) != self._failure:
                log.warning("cannot post events: %s", error)
            self._failure = str(error)
            if self._retries and not isinstance(error, Rejected):
                return False
            self._dropped.inc()
        else:
            self._failure = ""
        return True

    def _post(self, about: ObjectRef, queued: _Queued) -> None:
        involved = {"apiVersion": about.api_version, "kind": about.kind, "name": about.name, "uid": about.uid}
        event, stamp = queued.event, queued.time.strftime("%Y-%m-%dT%H:%M:%SZ")
        body = {
            "metadata": {"generateName": "nearfit-"},
            "involvedObject": involved | ({"namespace": about.namespace} if about.namespace else {}),
            "type": "Warning" if event.warning else "Normal",
            "reason": event.reason,
            "message": event.message[:_LONGEST_MESSAGE],
            "source": {"component": "nearfit", "host": queued.host},
            "firstTimestamp": stamp,
            "lastTimestamp": stamp,
            "count": 1,
        }
        self._server.send("create events", f"/api/v1/namespaces/{about.namespace or 'default'}/events", body)
