"""Reads from the pods' cgroups how much memory each has on each NUMA node."""

import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from nearfit.host.cgroups import Cgroups, PodCgroup
from nearfit.model.errors import NearfitError
from nearfit.model.units import NumaId, PodUid

_LONGEST_PERIOD = 10


class NumaStats:
    """The kernel walks a cgroup's whole tree for each read, so these are read less often than the GPUs."""

    def __init__(self, cgroup_root: Path, interval: float) -> None:
        self._cgroups = Cgroups(cgroup_root)
        self._period = min(_LONGEST_PERIOD, 10 * interval)
        self._due = 0.0
        self._used: dict[PodUid, dict[NumaId, int]] = {}
        self.live: Mapping[PodUid, PodCgroup] = {}
        self.error = ""

    def refresh(self) -> None:
        if self.error and time.monotonic() < self._due:
            return
        try:
            self.live, self.error = self._cgroups.pods(), ""
        except NearfitError as error:
            self.live, self.error = {}, str(error)

    def used(self, pods: Iterable[PodUid]) -> Mapping[PodUid, dict[NumaId, int]]:
        if time.monotonic() >= self._due:
            self._used, self._due = {}, time.monotonic() + self._period
        self._used = {
            pod: self._used[pod] if pod in self._used else self._read(pod) for pod in pods if pod in self.live
        }
        return self._used

    def _read(self, pod: PodUid) -> dict[NumaId, int]:
        try:
            return self.live[pod].pages()
        except NearfitError:
            return {}
