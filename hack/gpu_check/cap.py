"""Tries the driver's memory cap, with nearfit's own code, on a cgroup made for the purpose."""

import os
import shutil
from pathlib import Path

import pynvml

from hack.gpu_check.loads import Loads
from hack.gpu_check.recording import Recorder
from hack.gpu_check.report import Report
from nearfit.host.nvml.calls.caps import MemoryCapper
from nearfit.host.nvml.calls.errors import Error, Handle, is_absent
from nearfit.model.units import MIB

# A context takes up to 1 GiB of the cap.
_CAP_MIB, _WITHIN_MIB, _PAST_MIB = 2048, 256, 2560
_OUT_OF_MEMORY = "cuMemAlloc_v2 failed with CUDA error 2"
_WHAT = "setting and enforcing a cap"


def _has_caps(handle: Handle, root: Path) -> bool:
    """Reading a cap needs no privileges."""
    try:
        pynvml.nvmlDeviceGetMemoryLimits_v1(handle, pynvml.c_nvmlGetMemoryLimits_v1_t(os.fsencode(root)))
    except Error as error:
        return not is_absent(error)
    return True


def check_cap(report: Report, recorder: Recorder, loads: Loads, handle: Handle, root: Path) -> None:
    with recorder.step("read cap"):
        has_caps = _has_caps(handle, root)
    if not has_caps:
        report.skip(_WHAT, "this driver has no cap for this GPU; it came with R615")
    elif not (root / "cgroup.controllers").exists():
        report.skip(_WHAT, f"the driver has the cap, but {root} is not cgroup v2")
    elif not os.access(root, os.W_OK):
        report.skip(_WHAT, f"the driver has the cap, but setting one needs root and a writable {root}")
    else:
        (cgroup := root / f"nearfit-gpu-check-{os.getpid()}").mkdir()
        try:
            _try_cap(report, recorder, loads, handle, cgroup)
        finally:
            # The kernel refuses to unlink a cgroup's files, and removes them with the directory.
            shutil.rmtree(cgroup, ignore_errors=True)


def _try_cap(report: Report, recorder: Recorder, loads: Loads, handle: Handle, cgroup: Path) -> None:
    if (said := loads.try_allocation(_PAST_MIB, cgroup)) != "ready":
        report.skip(_WHAT, f"{_PAST_MIB} MiB cannot be allocated even with no cap: {said}")
        return
    with recorder.step("set cap", bytes=_CAP_MIB * MIB):
        held = MemoryCapper(handle).apply({str(cgroup): _CAP_MIB * MIB}, {}).get(str(cgroup))
    if not held and os.geteuid():
        report.skip(_WHAT, "the driver has the cap, but setting one needs root")
    elif not held and (cgroup.parent / "dmem.capacity").exists() and not (cgroup / "dmem.max").exists():
        report.skip(_WHAT, f"add +dmem to {cgroup.parent}/cgroup.subtree_control")
    else:
        report.compare("cap read back with soft limit 0, MiB", _CAP_MIB, held and held / MIB)
        within, past = (loads.try_allocation(mib, cgroup) for mib in (_WITHIN_MIB, _PAST_MIB))
        report.compare(f"allocating {_WITHIN_MIB} MiB succeeds", True, within == "ready")
        report.compare(f"allocating {_PAST_MIB} MiB runs out of memory", True, past == _OUT_OF_MEMORY)
