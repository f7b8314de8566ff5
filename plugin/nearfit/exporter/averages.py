"""Averages each process's utilization over the last seconds.

The driver seems to charge each of its ticks to one process. On a shared GPU, a busy process therefore has no
sample in most seconds, and too large a sample in the others. Only a sum of samples is accurate.
"""

from collections import deque
from collections.abc import Mapping

from nearfit.host.cgroup_names import Owner
from nearfit.host.gpus import Process

WINDOW_SECONDS = 15


class _History:
    __slots__ = ("_busy", "_decoder", "_encoder", "_samples")

    def __init__(self) -> None:
        self._samples: deque[tuple[float, int, int, int]] = deque()
        self._busy = self._encoder = self._decoder = 0

    def add(self, process: Process, taken: float) -> Process:
        if process.busy is None or process.encoder is None or process.decoder is None:
            return process
        samples = self._samples
        samples.append((taken, process.busy, process.encoder, process.decoder))
        self._busy += process.busy
        self._encoder += process.encoder
        self._decoder += process.decoder
        while samples[0][0] <= taken - WINDOW_SECONDS:
            _, busy, encoder, decoder = samples.popleft()
            self._busy -= busy
            self._encoder -= encoder
            self._decoder -= decoder
        count = len(samples)
        means = _mean(self._busy, count), _mean(self._encoder, count), _mean(self._decoder, count)
        return Process(process.pid, process.memory, *means, process.mps)


def _mean(total: int, count: int) -> int:
    """Returns a whole percentage, which is 0 only for a process that did nothing."""
    return total and (round(total / count) or 1)


class Averages:
    """The averages of one GPU's processes. A process is forgotten as soon as a reading leaves it out."""

    def __init__(self) -> None:
        self._histories: dict[tuple[Owner, int], _History] = {}

    def add(self, by_owner: Mapping[Owner, list[Process]], taken: float) -> dict[int, Process]:
        """Returns the processes by PID, with their means in place of their samples."""
        histories, averaged = {}, {}
        for owner, processes in by_owner.items():
            for process in processes:
                key = owner, process.pid
                history = histories[key] = self._histories.get(key) or _History()
                averaged[process.pid] = history.add(process, taken)
        self._histories = histories
        return averaged
