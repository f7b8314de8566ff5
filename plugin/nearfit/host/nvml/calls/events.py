"""Receives the Xid events of all the GPUs through one NVML event set."""

import ctypes
import time
from collections import Counter
from collections.abc import Iterator

import pynvml

from nearfit.host.gpus import FAILED, UNSUPPORTED, Xid
from nearfit.host.nvml.calls.errors import Error, Handle, is_absent, reason
from nearfit.model.units import LARGEST_XID, GpuUuid

_WAIT_MS = 60_000
_PAUSE_AFTER_ERROR = 1
# These two limit the cost of a flood of Xids to a few percent of a core.
_LARGEST_BURST = 200
_PAUSE_AFTER_BURST = 0.1


def _address(handle: Handle) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


class Events:
    def __init__(self) -> None:
        self._set: Handle = None
        self._uuids: dict[int | None, GpuUuid] = {}
        self.failure = ""
        self._open()

    def _open(self) -> None:
        try:
            self._set, self.failure = pynvml.nvmlEventSetCreate(), ""
        except Error as error:
            self.failure = UNSUPPORTED if is_absent(error) else FAILED

    def add(self, handle: Handle, uuid: GpuUuid) -> str:
        """Registers the GPU, and returns the reason if that fails. It is safe to call again."""
        self._uuids[_address(handle)] = uuid
        if not self._set:
            return self.failure or FAILED
        try:
            pynvml.nvmlDeviceRegisterEvents(handle, pynvml.nvmlEventTypeXidCriticalError, self._set)
        except Error as error:
            return reason(error)
        return ""

    def bursts(self) -> Iterator[Counter[Xid]]:
        """Yields batches of Xids forever, or nothing if the driver does not support events."""
        while not self._set and self.failure == FAILED:
            time.sleep(_PAUSE_AFTER_ERROR)
            self._open()
        while self._set:
            burst: Counter[Xid] = Counter()
            pause = _PAUSE_AFTER_BURST
            try:
                for wait in (_WAIT_MS, *[0] * _LARGEST_BURST):
                    event = pynvml.nvmlEventSetWait_v2(self._set, wait)
                    if uuid := self._uuids.get(_address(event.device)):
                        burst[Xid(uuid, min(event.eventData, LARGEST_XID))] += 1
            except Error as error:
                if error.value != pynvml.NVML_ERROR_TIMEOUT:
                    pause, self.failure = _PAUSE_AFTER_ERROR, FAILED
            if burst:
                yield burst
            time.sleep(pause)
            self.failure = ""
