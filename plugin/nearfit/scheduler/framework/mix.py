"""What pods have asked for so far, and what that says of the room that will be left over."""

from collections import Counter

import numpy as np

from nearfit.model import names
from nearfit.model.units import WHOLE_PERCENT
from nearfit.scheduler.framework.pods import Pod
from nearfit.scheduler.framework.table import Numbers

LARGEST_GPU = 2048
"""In GiB. Larger ones count as this."""
# The chance, beside those of the sizes that fit, that no further slice comes.
_NO_MORE = 0.02
_MEMORY = 20_000
_MOST_SHAPES = 512


class Mix:
    def __init__(self) -> None:
        self._shapes: Counter[tuple[int, int]] = Counter()
        self._cpu = self._memory = 0.0
        self._seen = 0
        self._worked_out = (-1, 0)
        self.leftover: Numbers = np.zeros(1, np.float32)
        """By the GiB free on a GPU that is in use: the GiB that will never be used."""
        self.cpu_per_gpu = self.memory_per_gpu = 0.0

    def observe(self, pod: Pod) -> None:
        """Once for each pod. Old ones fade."""
        slices = [limits for limits in pod.limits.values() if limits.get(names.GPU_MEMORY, 0) > 0]
        for limits in slices:
            percent = limits.get(names.GPU_PERCENT, 0)
            count = max(1, limits.get(names.GPU_COUNT) or -(-percent // WHOLE_PERCENT))
            shape = min(limits[names.GPU_MEMORY] // count, LARGEST_GPU), min(percent // count, WHOLE_PERCENT)
            if shape in self._shapes or len(self._shapes) < _MOST_SHAPES:
                self._shapes[shape] += min(count, 64)
        if slices:
            self._cpu, self._memory, self._seen = (
                self._cpu + pod.cpu,
                self._memory + pod.memory,
                self._seen + 1,
            )
        if self._shapes.total() > _MEMORY:
            self._shapes = +Counter({shape: count // 2 for shape, count in self._shapes.items()})
            self._cpu, self._memory = self._cpu / 2, self._memory / 2

    def work_out(self, unit: int) -> None:
        """For GPUs of up to so many GiB. It is done again only when enough has changed."""
        seen, before = self._worked_out
        if before == unit and self._seen - seen <= min(seen // 20, 500):
            return
        self._worked_out, unit = (self._seen, unit), min(unit, LARGEST_GPU)
        sizes: Counter[int] = Counter()
        for (memory, percent), count in self._shapes.items():
            sizes[max(1, memory, -(-percent * unit // WHOLE_PERCENT))] += count
        gpus = sum(min(size, unit) * count for size, count in sizes.items()) / unit
        self.cpu_per_gpu, self.memory_per_gpu = (
            total / gpus if gpus else 0.0 for total in (self._cpu, self._memory)
        )
        slices = sorted(size for size in sizes if size < unit)
        steps = np.array(slices, np.intp)
        chances = np.array([sizes[size] for size in slices]) / max(1, sum(sizes[size] for size in slices))
        leftover, fitting = np.zeros(unit + 1), np.searchsorted(steps, np.arange(unit + 1), "right")
        for free in range(1, unit + 1):
            odds = chances[: fitting[free]]
            leftover[free] = (odds @ leftover[free - steps[: len(odds)]] + _NO_MORE * free) / (
                odds.sum() + _NO_MORE
            )
        self.leftover = leftover.astype(np.float32)
