"""Every call into NVML."""

import time
from collections.abc import Callable
from typing import Any

import pynvml

from nearfit.core.units import WHOLE_PERCENT, GpuUuid
from nearfit.host.gpus import Device, Process, Reading
from nearfit.host.nvml.messages import Driver

Error = pynvml.NVMLError
Handle = Any

_ABSENT = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
_LOST = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
_IDLE = (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_SUCCESS)
_LARGEST_PID = 1 << 22
_LARGEST_MEMORY = 1 << 50
_AFFINITY_WORDS = 16
_NVSWITCH = 2
_LIST_TRIES = 3


def start() -> Driver:
    pynvml.nvmlInit()
    return Driver(_optional(pynvml.nvmlSystemGetDriverVersion) or "", pynvml.nvmlDeviceGetCount())


def _optional(call: Callable[..., Any], *args: object) -> Any:
    """None for any failure short of a lost GPU."""
    try:
        return call(*args)
    except Error as error:
        if error.value in _LOST:
            raise
        return None


def _memory(handle: Handle) -> tuple[int, int, int] | None:
    """Total, reserved and used. None on a GPU with unified memory."""
    try:
        info = pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2)
        return (info.total, info.reserved, info.used) if info.total else None
    except Error as error:
        if error.value not in (*_ABSENT, pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH):
            raise
    try:
        info = pynvml.nvmlDeviceGetMemoryInfo(handle)
    except Error as error:
        if error.value not in _ABSENT:
            raise
        return None
    return (info.total, 0, info.used) if info.total else None


def in_mig_mode(handle: Handle) -> bool:
    """Now, or after the next reset."""
    try:
        return any(pynvml.nvmlDeviceGetMigMode(handle))
    except Error as error:
        if error.value not in _ABSENT:
            raise
        return False


def identify(index: int) -> tuple[Handle, Device]:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    total, reserved, _ = _memory(handle) or (None, 0, 0)
    pci = _optional(pynvml.nvmlDeviceGetPciInfo, handle)
    nvlinks, switch_links = _nvlinks(handle)
    return handle, Device(
        index,
        GpuUuid(pynvml.nvmlDeviceGetUUID(handle)),
        _optional(pynvml.nvmlDeviceGetName, handle) or "",
        total,
        reserved,
        _optional(pynvml.nvmlDeviceGetMinorNumber, handle),
        pci.busId if pci else "",
        _near_nodes(handle),
        in_mig_mode(handle),
        nvlinks,
        switch_links,
    )


def _near_nodes(handle: Handle) -> tuple[int, ...]:
    words = _optional(
        pynvml.nvmlDeviceGetMemoryAffinity, handle, _AFFINITY_WORDS, pynvml.NVML_AFFINITY_SCOPE_NODE
    )
    return tuple(64 * i + bit for i, word in enumerate(words or ()) for bit in range(64) if word >> bit & 1)


def _nvlinks(handle: Handle) -> tuple[tuple[str, ...], int]:
    peers, switch_links = [], 0
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        if not _optional(pynvml.nvmlDeviceGetNvLinkState, handle, link):
            continue
        if _optional(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link) == _NVSWITCH:
            switch_links += 1
        elif remote := _optional(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link):
            peers.append(remote.busId)
    return tuple(peers), switch_links


def pcie_level(a: Handle, b: Handle) -> int | None:
    try:
        return int(pynvml.nvmlDeviceGetTopologyCommonAncestor(a, b))
    except Error:
        return None


def is_lost(error: pynvml.NVMLError) -> bool:
    return error.value in _LOST


def read(handle: Handle, device: Device, window: float) -> Reading:
    """Raises if the GPU is lost, or if it gives neither its memory nor its utilization."""
    rates = _optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
    memory = _optional(_memory, handle) if rates else _memory(handle)
    processes, complete = _processes(handle, window)
    return Reading(
        device.uuid,
        time.monotonic(),
        _plausible(memory[2], memory[0]) if memory else None,
        _plausible(rates.gpu, WHOLE_PERCENT) if rates else None,
        processes,
        complete,
    )


def _plausible(value: int | None, most: int) -> int | None:
    return value if value is not None and value <= most else None


def _listed(call: Callable[..., Any], *args: object, empty: tuple[int, ...] = ()) -> list[Any] | None:
    """A list can grow between the call for its size and the call for its entries."""
    for _ in range(_LIST_TRIES):
        try:
            return list(call(*args))
        except Error as error:
            if error.value in _LOST:
                raise
            if error.value != pynvml.NVML_ERROR_INSUFFICIENT_SIZE:
                return [] if error.value in empty else None
    return None


def _processes(handle: Handle, window: float) -> tuple[tuple[Process, ...] | None, bool]:
    """Each process once, and whether the driver's lists could be trusted."""
    lists = [
        _listed(pynvml.nvmlDeviceGetComputeRunningProcesses, handle),
        _listed(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle, empty=_ABSENT),
        _listed(pynvml.nvmlDeviceGetMPSComputeRunningProcesses, handle, empty=_ABSENT),
    ]
    if lists[0] is None:
        return None, False
    entries = [entry for found in lists for entry in found or ()]
    possible = [entry for entry in entries if 0 < entry.pid <= _LARGEST_PID]
    memory: dict[int, int | None] = {}
    for entry in possible:
        if memory.get(entry.pid) is None:
            memory[entry.pid] = _plausible(entry.usedGpuMemory, _LARGEST_MEMORY)
    since = int((time.time() - window) * 1e6)
    samples = _listed(pynvml.nvmlDeviceGetProcessUtilization, handle, since, empty=_IDLE) if memory else []
    newest = {sample.pid: sample.smUtil for sample in sorted(samples or (), key=lambda s: s.timeStamp)}
    processes = tuple(
        Process(pid, size, None if samples is None else _plausible(newest.get(pid, 0), WHOLE_PERCENT))
        for pid, size in memory.items()
    )
    return processes, None not in lists and len(possible) == len(entries)
