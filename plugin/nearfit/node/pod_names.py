"""Each pod's `namespace/name`, for the log."""

from collections.abc import Callable
from pathlib import Path

from nearfit.host.pod_logs import find_pod_name
from nearfit.kube.pods import NodePods
from nearfit.model.allocation import QRM
from nearfit.model.state import NodeState
from nearfit.model.units import PodUid

_MOST_REMEMBERED = 1024


class PodNames:
    """It remembers names, because a pod is often gone by the time its release is logged."""

    def __init__(self, log_root: Path, api: NodePods | None, state: Callable[[], NodeState]) -> None:
        self._log_root, self._api, self._state = log_root, api, state
        self._known: dict[str, str] = {}

    def find(self, uid: str) -> str | None:
        """The log's handler calls it under its lock, so one thread at a time."""
        if uid not in self._known and (name := self._look_up(PodUid(uid))):
            self._known[uid] = name
            if len(self._known) > _MOST_REMEMBERED:
                del self._known[next(iter(self._known))]
        return self._known.get(uid)

    def _look_up(self, uid: PodUid) -> str | None:
        if self._api and (pod := self._api.get(uid)):
            return str(pod.reference)
        if found := find_pod_name(self._log_root, uid):
            return "/".join(found)
        told = allocation.qrm.values() if (allocation := self._state().of(QRM).get(uid)) else ()
        return next((f"{entry.namespace}/{entry.pod_name}" for entry in told if entry.pod_name), None)
