"""Acting on the watchdog's findings: a log line, an event and, if the operator opted in, an eviction."""

import logging
import threading
import time
from collections.abc import Callable

from nearfit.config.limits import LimitSettings
from nearfit.exporter.snapshot import Snapshot
from nearfit.kube import actions
from nearfit.kube.client import Forbidden
from nearfit.kube.pods import NodePods
from nearfit.model.errors import NearfitError, quote
from nearfit.model.units import MIB, PodUid

log = logging.getLogger(__name__)

_RETRY_SECONDS = 10


class Overruns:
    """On a thread of its own, since the API server can be slow."""

    def __init__(
        self, settings: LimitSettings, frame: Callable[[], Snapshot], api: NodePods | None, fresh_for: float
    ):
        self._settings, self._frame, self._api, self._fresh_for = settings, frame, api, fresh_for
        self._next_try: dict[PodUid, float] = {}
        self._told: set[PodUid] = set()
        self.evictions = 0
        self.refusal = ""
        """Set from when the API server forbids an eviction until it allows one."""

    def start(self) -> None:
        threading.Thread(target=self._run, name="overruns", daemon=True).start()

    def can_evict(self, uid: PodUid) -> bool:
        return self._should_evict(uid) and not self.refusal and not (self._api and self._api.error)

    def _should_evict(self, uid: PodUid) -> bool:
        """Evicting a static pod would only remove its mirror."""
        pod = self._api.get(uid) if self._api and self._settings.evict_overruns else None
        return pod is not None and pod.api_uid == uid

    def _run(self) -> None:
        while True:
            time.sleep(1)
            try:
                self.act()
            except Exception:
                log.exception("acting on an overrun failed")

    def act(self) -> None:
        found = self._current()
        self._next_try = {uid: due for uid, due in self._next_try.items() if uid in found}
        self._told &= found.keys()
        for uid, message in found.items():
            if uid not in self._next_try:
                log.warning("pod %s: %s", uid, message, extra={"event": "GpuMemoryOverrun", "pod_uid": uid})
            if time.monotonic() >= self._next_try.get(uid, 0):
                done = self._respond(uid, message)
                self._next_try[uid] = float("inf") if done else time.monotonic() + _RETRY_SECONDS

    def _current(self) -> dict[PodUid, str]:
        return {
            PodUid(row.who.pod_uid): (
                f"Container {quote(row.who.container)} uses {(row.memory_used or 0) // MIB} MiB of GPU "
                f"{frame.gpu.index}, and booked {(row.memory_limit or 0) // MIB}. Raise its "
                "nearfit.io/gpu-memory-gib, or have it keep to NEARFIT_GPU_MEMORY_BYTES."
            )
            for frame in self._frame().gpus
            if frame.taken is not None and time.monotonic() - frame.taken <= self._fresh_for
            for row in frame.rows
            if row.overrun
        }

    def _respond(self, uid: PodUid, message: str) -> bool:
        """False if it should be tried again."""
        if self._api is None:
            return True
        pod = self._api.get(uid)
        if pod is None:
            return False
        evict = self._should_evict(uid)
        if uid not in self._told:
            try:
                text = f"{message} Evicting the pod." if evict else message
                actions.post_event(
                    self._api.server, self._api.node_name, pod, actions.Event("GpuMemoryOverrun", text)
                )
                self._told.add(uid)
            except NearfitError as error:
                log.warning("could not post an event on pod %s: %s", uid, error)
        if not evict:
            return uid in self._told
        # The event may have taken a while, and the overrun may be over.
        if uid not in self._current():
            return False
        try:
            if actions.evict(self._api.server, pod):
                log.warning("evicted pod %s", uid, extra={"event": "Evicted", "pod_uid": uid})
                self.evictions, self.refusal = self.evictions + 1, ""
        except NearfitError as error:
            log.warning("could not evict pod %s: %s", uid, error)
            if isinstance(error, Forbidden):
                self.refusal = "The API server forbade an eviction. Allow nearfit to create pods/eviction."
            return False
        return True
