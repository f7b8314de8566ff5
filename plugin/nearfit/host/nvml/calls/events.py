"""Xid events, from all the GPUs through one set."""

import ctypes
import time
from collections.abc import Iterator

import pynvml

from nearfit.core.units import GpuUuid
from nearfit.host.gpus import Xid
from nearfit.host.nvml.calls.errors import Error, Handle, optional

_WAIT_MS = 60_000
_PAUSE_AFTER_ERROR = 5


def _address(handle: Handle) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


class Events:
    def __init__(self) -> None:
        self._set = optional(pynvml.nvmlEventSetCreate)
        self._uuids: dict[int | None, GpuUuid] = {}

    def add(self, handle: Handle, uuid: GpuUuid) -> None:
        self._uuids[_address(handle)] = uuid
        if self._set:
            optional(pynvml.nvmlDeviceRegisterEvents, handle, pynvml.nvmlEventTypeXidCriticalError, self._set)

    def xids(self) -> Iterator[Xid]:
        """For as long as the process lives, or not at all with a driver that has no events."""
        while self._set:
            try:
                event = pynvml.nvmlEventSetWait_v2(self._set, _WAIT_MS)
            except Error as error:
                if error.value != pynvml.NVML_ERROR_TIMEOUT:
                    time.sleep(_PAUSE_AFTER_ERROR)
                continue
            if uuid := self._uuids.get(_address(event.device)):
                yield Xid(uuid, event.eventData)
