"""Evicting a pod that has waited too long, so that its controller can try another node."""

import logging
import threading
import time
from collections.abc import Callable

from nearfit.kube import actions
from nearfit.kube.pods import NodePods
from nearfit.model.errors import NearfitError
from nearfit.model.state import NodeState
from nearfit.model.units import PodUid

log = logging.getLogger(__name__)

_RETRY_SECONDS = 10


class Leaving:
    """Waiters that are being evicted, and must not be placed meanwhile. The keeper decides under the lock."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.pods: set[PodUid] = set()


class PendingPodEvictor:
    """On a thread of its own, since the API server can be slow."""

    def __init__(
        self, timeout: float, state: Callable[[], NodeState], api: NodePods, leaving: Leaving
    ) -> None:
        self._leaving = leaving
        self._timeout, self._state, self._api = timeout, state, api
        self._due: dict[PodUid, float] = {}
        self.trouble = ""
        api.server.meters.placement_evictions[()] = 0

    def start(self) -> None:
        threading.Thread(target=self._run, name="timeouts", daemon=True).start()

    def _run(self) -> None:
        while True:
            time.sleep(1)
            try:
                self.act(time.monotonic())
            except Exception:
                log.exception("acting on --placement-timeout failed")

    def act(self, now: float) -> None:
        # Time without the API server does not count: a pod may have waited for nothing else.
        waiting = self._state().waiting if self._api.is_current else {}
        self._due = {uid: self._due.get(uid, now + self._timeout) for uid in waiting}
        self._leaving.pods.intersection_update(self._state().waiting)
        if not waiting:
            self.trouble = ""
        for uid in [uid for uid, due in self._due.items() if now >= due]:
            try:
                self._evict(uid)
                self._due[uid], self.trouble = float("inf"), ""
            except NearfitError as error:
                self._leaving.pods.discard(uid)
                self._due[uid] = now + _RETRY_SECONDS
                self.trouble = f"A pod is past --placement-timeout, and cannot be evicted: {error}."

    def _evict(self, uid: PodUid) -> None:
        api = self._api
        with self._leaving.lock:
            pod, reason = api.get(uid), self._state().waiting.get(uid)
            # Evicting a static pod would only remove its mirror.
            if reason is None or pod is None or pod.api_uid != uid:
                return
            self._leaving.pods.add(uid)
        if not actions.evict(api.server, pod):
            return
        api.server.meters.placement_evictions[()] += 1
        text = f"Evicted after {self._timeout:g} s without a grant: {reason}"
        log.warning("pod %s: %s", uid, text, extra={"event": "PlacementTimeout", "pod_uid": uid})
        try:
            actions.post_event(api.server, api.node_name, pod, actions.Event("PlacementTimeout", text))
        except NearfitError as error:
            log.warning("could not post an event on pod %s: %s", uid, error)
