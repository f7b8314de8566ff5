"""Counts and timings of our own work. Each is keyed by the values of its labels."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field

Key = tuple[str, ...]

BOUNDS = (0.0001, 0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 30)


class Timings:
    def __init__(self, bounds: tuple[float, ...] = BOUNDS) -> None:
        self.bounds = bounds
        self.rows: dict[Key, list[float]] = {}
        """How many fell under each bound and over the last, and then their sum."""

    def add(self, key: Key, seconds: float) -> None:
        row = self.rows.get(key) or self.rows.setdefault(key, [0] * (len(self.bounds) + 2))
        row[bisect_left(self.bounds, seconds)] += 1
        row[-1] += seconds


@dataclass(frozen=True, slots=True)
class Metrics:
    calls: Counter[Key] = field(default_factory=Counter)
    call_times: Timings = field(default_factory=Timings)
    registrations: Counter[Key] = field(default_factory=Counter)
    watchers: Counter[Key] = field(default_factory=Counter)
    writes: Counter[Key] = field(default_factory=Counter)
    write_times: Timings = field(default_factory=Timings)
    reconcile_times: Timings = field(default_factory=Timings)
    sample_times: Timings = field(default_factory=Timings)
    nvml_starts: Counter[Key] = field(default_factory=Counter)
    api_requests: Counter[Key] = field(default_factory=Counter)
    dropped_events: Counter[Key] = field(default_factory=Counter)
    migrations: Counter[Key] = field(default_factory=Counter)
    placement_evictions: Counter[Key] = field(default_factory=Counter)
