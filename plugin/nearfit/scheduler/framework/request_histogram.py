"""A histogram of the slices requested so far, which predicts how much of a GPU will stay unused."""

from collections import Counter

import numpy as np

from nearfit.model import names
from nearfit.model.units import WHOLE_PERCENT
from nearfit.scheduler.framework.node_table import Numbers
from nearfit.scheduler.framework.pods import Pod

LARGEST_GPU = 2048
"""This is in GiB. Larger GPUs count as this size."""
# The chance that no further slice arrives, relative to the chances of the sizes that fit.
_NO_MORE = 0.02
_MOST_SAMPLES = 20_000
_MOST_SHAPES = 512
_SIZES = frozenset({names.GPU_MEMORY, names.GPU_PERCENT, names.WHOLE_GPU})


class RequestHistogram:
    def __init__(self) -> None:
        self._shapes: Counter[tuple[int, int]] = Counter()
        self._cpu = self._memory = 0.0
        self._seen = 0
        self._updated_at = (-1, 0)
        self.leftover: Numbers = np.zeros(1, np.float32)
        """Indexed by the free GiB of a GPU that is in use, the GiB that are expected to stay unused."""
        self.cpu_per_gpu = self.memory_per_gpu = 0.0

    def observe(self, pod: Pod) -> None:
        """Call this once for each pod. Old observations lose weight."""
        slices = [limits for limits in pod.limits.values() if not _SIZES.isdisjoint(limits)]
        for limits in slices:
            percent = limits.get(names.GPU_PERCENT, 0) + WHOLE_PERCENT * limits.get(names.WHOLE_GPU, 0)
            count = max(1, limits.get(names.GPU_COUNT) or -(-percent // WHOLE_PERCENT))
            shape = (
                min(limits.get(names.GPU_MEMORY, 0) // count, LARGEST_GPU),
                min(percent // count, WHOLE_PERCENT),
            )
            if shape in self._shapes or len(self._shapes) < _MOST_SHAPES:
                self._shapes[shape] += min(count, 64)
        if slices:
            self._cpu, self._memory, self._seen = (
                self._cpu + pod.cpu,
                self._memory + pod.memory,
                self._seen + 1,
            )
        if self._shapes.total() > _MOST_SAMPLES:
            self._shapes = +Counter({shape: count // 2 for shape, count in self._shapes.items()})
            self._cpu, self._memory = self._cpu / 2, self._memory / 2

    def update(self, largest_gpu: int) -> None:
        """Recomputes the predictions for GPUs of up to so many GiB, if enough has changed."""
        seen, before = self._updated_at
        if before == largest_gpu and self._seen - seen <= min(seen // 20, 500):
            return
        self._updated_at, largest_gpu = (self._seen, largest_gpu), min(largest_gpu, LARGEST_GPU)
        sizes: Counter[int] = Counter()
        for (memory, percent), count in self._shapes.items():
            # A percent alone is rounded down to GiB.
            rounding = WHOLE_PERCENT - 1 if memory else 0
            sizes[max(1, memory, (percent * largest_gpu + rounding) // WHOLE_PERCENT)] += count
        gpus = sum(min(size, largest_gpu) * count for size, count in sizes.items()) / largest_gpu
        self.cpu_per_gpu, self.memory_per_gpu = (
            total / gpus if gpus else 0.0 for total in (self._cpu, self._memory)
        )
        slices = sorted(size for size in sizes if size < largest_gpu)
        steps = np.array(slices, np.intp)
        chances = np.array([sizes[size] for size in slices]) / max(1, sum(sizes[size] for size in slices))
        leftover, fitting = (
            np.zeros(largest_gpu + 1),
            np.searchsorted(steps, np.arange(largest_gpu + 1), "right"),
        )
        for free in range(1, largest_gpu + 1):
            odds = chances[: fitting[free]]
            leftover[free] = (odds @ leftover[free - steps[: len(odds)]] + _NO_MORE * free) / (
                odds.sum() + _NO_MORE
            )
        self.leftover = leftover.astype(np.float32)
