"""Decides when the workloads that did not fit are tried again."""

from nearfit.scheduler.cache.cluster import Cache
from nearfit.scheduler.queue.sorted_queue import Queue
from nearfit.scheduler.queue.workload import Workload

# A disruption budget can change, and --keep-room-after can pass, although no capacity is freed.
_RETRY_ANYWAY_SECONDS = 2
# If every freed GPU restarted the search at the head of a long queue, its tail would never be tried. So the
# pause grows with the number of lanes, and the lanes behind the first ones have a longer pause.
_FEW_LANES, _FIRST_LANES, _SECONDS_PER_LANE = 4, 50, 0.005


class RetryTimer:
    def __init__(self, cache: Cache, queue: Queue[Workload]) -> None:
        self._cache, self._queue, self._generation = cache, queue, cache.generation
        self._retried_at = self._first_lanes_due = self._all_lanes_due = 0.0

    def requeue_inadmissible(self, now: float) -> None:
        may_fit = (
            self._cache.generation != self._generation or now - self._retried_at >= _RETRY_ANYWAY_SECONDS
        )
        if not may_fit or now < self._first_lanes_due:
            return
        self._generation, self._retried_at = self._cache.generation, now
        lanes, are_all_due = self._queue.inadmissible_lanes, now >= self._all_lanes_due
        self._queue.requeue_inadmissible(None if are_all_due else _FIRST_LANES)
        self._first_lanes_due = now + max(0, min(lanes, _FIRST_LANES) - _FEW_LANES) * _SECONDS_PER_LANE
        if are_all_due:
            self._all_lanes_due = now + max(0, lanes - _FIRST_LANES) * 2 * _SECONDS_PER_LANE
