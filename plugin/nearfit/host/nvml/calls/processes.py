"""Lists the processes on a GPU. A process that is in several of the driver's lists counts once."""

import time
from collections.abc import Callable
from typing import Any

import pynvml

from nearfit.host.gpus import FAILED, IMPOSSIBLE, UNSUPPORTED, Process
from nearfit.host.nvml.calls.errors import Error, Handle, reason
from nearfit.model.units import WHOLE_PERCENT

_LARGEST_PID = 1 << 22
_LARGEST_MEMORY = 1 << 50
_TRIES = 3
# pynvml raises for no samples, and also when the query for their number succeeds.
_NONE = (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_SUCCESS)

_Shares = tuple[int | None, int | None, int | None]


def _listed(call: Callable[..., Any], *args: object, empty: tuple[int, ...] = ()) -> list[Any] | str:
    """Returns the entries, or the reason for a failure.

    It retries, because a list can grow between the call for its size and the call for its entries.
    """
    for _ in range(_TRIES):
        try:
            return list(call(*args))
        except Error as error:
            if error.value != pynvml.NVML_ERROR_INSUFFICIENT_SIZE:
                return [] if error.value in empty else reason(error)
    return FAILED


def read_processes(
    handle: Handle, gpu_memory: int | None, window: float, failures: dict[str, str]
) -> tuple[Process, ...] | None:
    compute = _listed(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
    if isinstance(compute, str):
        failures["processes"] = compute
        return None
    graphics = _listed(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle)
    mps = _listed(pynvml.nvmlDeviceGetMPSComputeRunningProcesses, handle)
    memory: dict[int, int | None] = {}
    most = gpu_memory or _LARGEST_MEMORY
    for entries in (compute, graphics, mps):
        if isinstance(entries, str):
            if entries != UNSUPPORTED:
                failures["processes"] = entries
            continue
        for entry in entries:
            pid, size = entry.pid, entry.usedGpuMemory
            if not 0 < pid <= _LARGEST_PID:
                failures["processes"] = IMPOSSIBLE
            elif size is None or size > most:
                failures["process_memory"] = UNSUPPORTED if size is None else IMPOSSIBLE
                memory.setdefault(pid, None)
            else:
                memory[pid] = max(size, memory.get(pid) or 0)
    if sum(filter(None, memory.values())) > most:
        failures["process_memory"] = IMPOSSIBLE
    clients = set() if isinstance(mps, str) else {entry.pid for entry in mps}
    shares, rest = _shares(handle, window, failures) if memory else ({}, (0, 0, 0))
    return tuple(Process(pid, size, *shares.get(pid, rest), pid in clients) for pid, size in memory.items())


def _shares(handle: Handle, window: float, failures: dict[str, str]) -> tuple[dict[int, _Shares], _Shares]:
    """Returns each busy process's newest utilization, and the utilization to assume for the others."""
    since = int((time.time() - window) * 1e6)
    samples = _listed(pynvml.nvmlDeviceGetProcessUtilization, handle, since, empty=_NONE)
    if isinstance(samples, str):
        failures["process_utilization"] = samples
        return {}, (None, None, None)
    shares: dict[int, _Shares] = {}
    for sample in sorted(samples, key=lambda sample: sample.timeStamp):
        found = busy, encoder, decoder = sample.smUtil, sample.encUtil, sample.decUtil
        shares[sample.pid] = found
        if max(found) > WHOLE_PERCENT:
            failures["process_utilization"] = IMPOSSIBLE
            shares[sample.pid] = _possible(busy), _possible(encoder), _possible(decoder)
    return shares, (0, 0, 0)


def _possible(percent: int) -> int | None:
    return percent if percent <= WHOLE_PERCENT else None
