"""Xid events."""

import time
from collections.abc import Iterator

import pynvml

from nearfit.host.nvml.calls.errors import Error, Handle

_WAIT_MS = 60_000
_PAUSE_AFTER_ERROR = 5


def xids(handle: Handle) -> Iterator[int]:
    """For as long as the process lives, or not at all on a GPU that raises none."""
    try:
        events = pynvml.nvmlEventSetCreate()
        pynvml.nvmlDeviceRegisterEvents(handle, pynvml.nvmlEventTypeXidCriticalError, events)
    except Error:
        return
    while True:
        try:
            yield int(pynvml.nvmlEventSetWait_v2(events, _WAIT_MS).eventData)
        except Error as error:
            if error.value != pynvml.NVML_ERROR_TIMEOUT:
                time.sleep(_PAUSE_AFTER_ERROR)
