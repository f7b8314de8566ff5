"""Sets the driver's memory cap for a cgroup. Drivers support this from R615."""

import os
import time
from collections.abc import Mapping

import pynvml

from nearfit.host.gpus import FAILED, UNSUPPORTED
from nearfit.host.nvml.calls.errors import Error, Handle, reason

_RECHECK_SECONDS = 10


class MemoryCapper:
    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._tried: dict[tuple[str, int], str] = {}
        self._recheck_due = 0.0
        self._wanted: Mapping[str, int] | None = None
        self._held: dict[str, int] = {}
        self._failure: tuple[str, str] | None = None

    def apply(self, wanted: Mapping[str, int], failures: dict[str, str]) -> dict[str, int]:
        """Sets the caps, and returns those that read back correctly.

        A cap ends when its cgroup is removed.
        """
        if time.monotonic() >= self._recheck_due:
            self._tried, self._wanted, self._recheck_due = {}, None, time.monotonic() + _RECHECK_SECONDS
        if wanted is not self._wanted:
            self._try(wanted)
        if self._failure and os.path.isdir(self._failure[0]):
            failures["memory_cap"] = self._failure[1]
        return self._held

    def _try(self, wanted: Mapping[str, int]) -> None:
        tried, unsupported = {}, UNSUPPORTED in self._tried.values()
        # Children are set first, because clearing a child's soft limit also subtracts it from its parent's.
        for cap in sorted(wanted.items(), reverse=True):
            tried[cap] = (
                self._tried[cap] if cap in self._tried else UNSUPPORTED if unsupported else self._set(*cap)
            )
            unsupported |= tried[cap] == UNSUPPORTED
        self._tried, self._wanted = tried, wanted
        self._held = dict(cap for cap, failure in tried.items() if not failure)
        failed = ((cgroup, why) for (cgroup, _), why in tried.items() if why and os.path.isdir(cgroup))
        self._failure = next(failed, None)

    def _set(self, cgroup: str, size: int) -> str:
        """Returns the reason for a failure, or an empty string."""
        try:
            # With dmem, a soft limit is added to every ancestor and stays there after the cgroup is removed.
            # nearfit therefore sets the soft limit to 0, which also clears one from an earlier release.
            # A cgroup that cannot have a cap reports its parent's, so only a cap that we set is trusted.
            if self._get(cgroup) != (0, size) or self._held.get(cgroup) != size:
                limits = pynvml.c_nvmlSetMemoryLimits_v1_t(os.fsencode(cgroup), 0, size)
                pynvml.nvmlDeviceSetMemoryLimits_v1(self._handle, limits)
                return "" if self._get(cgroup) == (0, size) else FAILED
        except Error as error:
            return reason(error)
        return ""

    def _get(self, cgroup: str) -> tuple[int, int] | None:
        """Returns the soft and the hard limit, or None if the cgroup has none."""
        limits = pynvml.c_nvmlGetMemoryLimits_v1_t(os.fsencode(cgroup))
        try:
            pynvml.nvmlDeviceGetMemoryLimits_v1(self._handle, limits)
        except Error as error:
            if error.value != pynvml.NVML_ERROR_NOT_FOUND:
                raise
            return None
        return limits.softLimit, limits.hardLimit
