"""The loop that evicts this node's pods. A policy says which ones, and reports what came of it."""

import time
from collections.abc import Collection
from typing import Protocol

from nearfit.kube.eviction import evict
from nearfit.kube.objects import ObjectRef
from nearfit.kube.pods import NodePods
from nearfit.model.errors import NearfitError
from nearfit.model.units import PodUid
from nearfit.runtime.tasks import TaskRunner

_RETRY_SECONDS = 10


class EvictionPolicy(Protocol):
    def victims(self, now: float) -> Collection[PodUid]: ...
    def confirm(self, uid: PodUid) -> bool:
        """The last check before the request, since an earlier eviction may have taken a while."""

    def on_evicted(self, uid: PodUid, pod: ObjectRef) -> None: ...
    def on_failure(self, uid: PodUid, error: NearfitError) -> None: ...


class PodEvictor:
    """It has a thread of its own, because the API server can be slow."""

    def __init__(self, api: NodePods, policy: EvictionPolicy) -> None:
        self._api, self._policy = api, policy
        self._next_try: dict[PodUid, float] = {}

    def start(self, tasks: TaskRunner) -> None:
        tasks.every("evictions", 1, lambda: self.step(time.monotonic()))

    def step(self, now: float) -> None:
        self._next_try = {uid: self._next_try.get(uid, now) for uid in self._policy.victims(now)}
        for uid in [uid for uid, due in self._next_try.items() if now >= due]:
            if (pod := self._api.evictable(uid)) and self._policy.confirm(uid):
                try:
                    if evict(self._api.server, pod):
                        self._policy.on_evicted(uid, pod)
                    self._next_try[uid] = float("inf")
                except NearfitError as error:
                    self._next_try[uid] = now + _RETRY_SECONDS
                    self._policy.on_failure(uid, error)
