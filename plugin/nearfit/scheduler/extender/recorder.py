"""Timings, kept off the path of a call: it only appends, and they are sorted into buckets once a second."""

from collections import Counter, deque

from nearfit.runtime.exposition import Key, Timings

_BUFFER = 1000


class Recorder:
    def __init__(self) -> None:
        self.plugins, self.verbs = Timings(), Timings()
        self.results: Counter[Key] = Counter()
        self._buffer: deque[tuple[str, str, float]] = deque(maxlen=_BUFFER)

    def record(self, step: str, plugin: str, seconds: float) -> None:
        """When the buffer is full, the oldest is dropped."""
        self._buffer.append((step, plugin, seconds))

    def flush(self) -> None:
        while self._buffer:
            step, plugin, seconds = self._buffer.popleft()
            self.plugins.add((step, plugin), seconds)
