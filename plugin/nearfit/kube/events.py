"""Events on their way to the API server. Whoever posts one never waits for it."""

import logging
import queue
import threading
import time
from datetime import UTC, datetime

from nearfit.kube.actions import Event, post_event
from nearfit.kube.client import Rejected
from nearfit.kube.pods import NodePods
from nearfit.model.errors import NearfitError
from nearfit.model.units import PodUid

log = logging.getLogger(__name__)

MOST_WAITING = 1000
_LONGEST_PAUSE = 30.0
# A request takes the interpreter from the placement that it tells of.
_AFTER_THE_REPLY = 0.05


class EventRecorder:
    def __init__(self, api: NodePods) -> None:
        self._api = api
        self._queue: queue.Queue[tuple[PodUid | None, Event, datetime]] = queue.Queue(MOST_WAITING)
        self._failure = ""

    def start(self) -> None:
        threading.Thread(target=self._run, name="events", daemon=True).start()

    def post(self, pod: PodUid | None, event: Event) -> None:
        """About the node itself if there is no pod."""
        try:
            self._queue.put_nowait((pod, event, datetime.now(UTC)))
        except queue.Full:
            self._api.server.meters.dropped_events[()] += 1

    def _run(self) -> None:
        while True:
            was_idle, item, pause = self._queue.empty(), self._queue.get(), 0.1
            if was_idle:
                time.sleep(_AFTER_THE_REPLY)
            while not self._deliver(*item):
                time.sleep(pause := min(2 * pause, _LONGEST_PAUSE))

    def _deliver(self, uid: PodUid | None, event: Event, when: datetime) -> bool:
        """False if it should be tried again."""
        api = self._api
        pod = api.get(uid) if uid else None
        if uid and not pod:
            return api.is_current
        try:
            post_event(api.server, api.node_name, pod, event, when)
        except NearfitError as error:
            if str(error) != self._failure:
                log.warning("cannot post events: %s", error)
            self._failure = str(error)
            if not isinstance(error, Rejected):
                return False
            api.server.meters.dropped_events[()] += 1
        else:
            self._failure = ""
        return True
