"""Reads a GPU's fixed properties, such as its name, memory size and links."""

import ctypes

import pynvml

from nearfit.host.gpus import Device
from nearfit.host.nvml.calls.errors import Error, Handle, if_supported, optional
from nearfit.host.nvml.messages import Driver
from nearfit.model.units import GpuUuid

_AFFINITY_WORDS = 16
_NVSWITCH = 2


class Unloadable(Exception):
    pass


def start(library: str) -> Driver:
    try:
        pynvml.nvmlInit()
    except Error as error:
        if error.value != pynvml.NVML_ERROR_LIBRARY_NOT_FOUND or not library:
            raise
        # Once the library is loaded by its path, pynvml can load it by its name.
        try:
            ctypes.CDLL(library)
        except OSError as failure:
            raise Unloadable(str(failure)) from None
        pynvml.nvmlInit()
    return Driver(optional(pynvml.nvmlSystemGetDriverVersion) or "", pynvml.nvmlDeviceGetCount(), _excluded())


def _excluded() -> tuple[str, ...]:
    """Returns the bus IDs of the GPUs in the kernel module's NVreg_ExcludedGpus."""
    count = optional(pynvml.nvmlGetExcludedDeviceCount) or 0
    found = (optional(pynvml.nvmlGetExcludedDeviceInfoByIndex, index) for index in range(count))
    return tuple(info.pci.busId for info in found if info)


def memory(handle: Handle) -> tuple[int, int, int] | None:
    """Returns the total, reserved and used bytes, or None for a GPU with unified memory."""
    query = pynvml.nvmlDeviceGetMemoryInfo
    info = if_supported(query, handle, pynvml.nvmlMemory_v2) or if_supported(query, handle)
    return (info.total, getattr(info, "reserved", 0), info.used) if info and info.total else None


def in_mig_mode(handle: Handle) -> bool:
    """Whether the GPU is in MIG mode, or will be after its next reset."""
    return any(if_supported(pynvml.nvmlDeviceGetMigMode, handle) or ())


def identify(index: int) -> tuple[Handle, Device]:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    # A GPU in MIG mode reports its size only to a privileged caller.
    mig = in_mig_mode(handle)
    total, reserved, _ = (optional(memory, handle) if mig else memory(handle)) or (None, 0, 0)
    pci = optional(pynvml.nvmlDeviceGetPciInfo, handle)
    nvlinks, switch_links = _nvlinks(handle)
    return handle, Device(
        index,
        GpuUuid(pynvml.nvmlDeviceGetUUID(handle)),
        optional(pynvml.nvmlDeviceGetName, handle) or "",
        total,
        reserved,
        optional(pynvml.nvmlDeviceGetMinorNumber, handle),
        pci.busId if pci else "",
        _near_nodes(handle),
        mig,
        nvlinks,
        switch_links,
        optional(pynvml.nvmlDeviceGetNumaNodeId, handle),
    )


def _near_nodes(handle: Handle) -> tuple[int, ...]:
    words = optional(
        pynvml.nvmlDeviceGetMemoryAffinity, handle, _AFFINITY_WORDS, pynvml.NVML_AFFINITY_SCOPE_NODE
    )
    return tuple(64 * i + bit for i, word in enumerate(words or ()) for bit in range(64) if word >> bit & 1)


def _nvlinks(handle: Handle) -> tuple[tuple[str, ...], int]:
    peers, switch_links = [], 0
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        if not optional(pynvml.nvmlDeviceGetNvLinkState, handle, link):
            continue
        if optional(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link) == _NVSWITCH:
            switch_links += 1
        elif remote := optional(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link):
            peers.append(remote.busId)
    return tuple(peers), switch_links


def pcie_level(a: Handle, b: Handle) -> int | None:
    try:
        return int(pynvml.nvmlDeviceGetTopologyCommonAncestor(a, b))
    except Error:
        return None
