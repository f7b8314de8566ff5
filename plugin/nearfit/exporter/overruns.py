"""Acting on the watchdog's findings: a log line, an event and, if the operator opted in, an eviction."""

import logging
import threading
import time
from collections.abc import Callable

from nearfit.config.settings import Settings
from nearfit.core.errors import NearfitError, quote
from nearfit.core.units import MIB, PodUid
from nearfit.exporter.bookings import Who
from nearfit.exporter.frame import Frame
from nearfit.kube import actions
from nearfit.kube.pods import NodePods

log = logging.getLogger(__name__)

_RETRY_SECONDS = 10


class Overruns:
    """On a thread of its own, since the API server can be slow."""

    def __init__(
        self, settings: Settings, frame: Callable[[], Frame], api: NodePods | None, fresh_for: float
    ):
        self._settings, self._frame, self._api, self._fresh_for = settings, frame, api, fresh_for
        self._next_try: dict[Who, float] = {}
        self._told: set[Who] = set()
        self.evictions = 0

    def start(self) -> None:
        threading.Thread(target=self._run, name="overruns", daemon=True).start()

    def _run(self) -> None:
        while True:
            time.sleep(1)
            try:
                self.act()
            except Exception:
                log.exception("acting on an overrun failed")

    def act(self) -> None:
        found = self._current()
        self._next_try = {who: due for who, due in self._next_try.items() if who in found}
        self._told &= found.keys()
        for who, message in found.items():
            if who not in self._next_try:
                log.warning("pod %s: %s", who.pod_uid, message)
            if time.monotonic() >= self._next_try.get(who, 0):
                done = self._respond(who, message)
                self._next_try[who] = float("inf") if done else time.monotonic() + _RETRY_SECONDS

    def _current(self) -> dict[Who, str]:
        return {
            row.who: (
                f"Container {quote(row.who.container)} uses {(row.memory_used or 0) // MIB} MiB of GPU "
                f"{frame.gpu.index}, and booked {(row.memory_limit or 0) // MIB}. Raise its "
                "nearfit.io/gpu-memory-gib, or have it keep to NEARFIT_GPU_MEMORY_BYTES."
            )
            for frame in self._frame().gpus
            if frame.taken is not None and time.monotonic() - frame.taken <= self._fresh_for
            for row in frame.rows
            if row.overrun
        }

    def _respond(self, who: Who, message: str) -> bool:
        """False if it should be tried again."""
        if self._api is None:
            return True
        pod = self._api.get(PodUid(who.pod_uid))
        if pod is None:
            return False
        evict = self._settings.evict_overruns
        if who not in self._told:
            try:
                text = f"{message} Evicting the pod." if evict else message
                actions.warn(self._api.server, pod, self._api.node_name, "GpuMemoryOverrun", text)
                self._told.add(who)
            except NearfitError as error:
                log.warning("could not post an event on pod %s: %s", who.pod_uid, error)
        if not evict:
            return who in self._told
        # The event may have taken a while, and the overrun may be over.
        if who not in self._current():
            return False
        try:
            actions.evict(self._api.server, pod)
        except NearfitError as error:
            log.warning("could not evict pod %s: %s", who.pod_uid, error)
            return False
        log.warning("evicted pod %s", who.pod_uid)
        self.evictions += 1
        return True
