"""nvidia-smi's figures, which are the reference."""

import subprocess
from typing import NamedTuple

from nearfit.model.errors import NearfitError
from nearfit.model.units import MIB


class Field(NamedTuple):
    ours: str
    """The metric's name after `nearfit_gpu_`."""
    scale: float
    """The number of nearfit's units in one of nvidia-smi's."""
    allowed: float
    """The difference allowed, in nvidia-smi's unit."""


FIELDS = {
    "memory.total": Field("memory_total_bytes", MIB, 1),
    "memory.reserved": Field("memory_reserved_bytes", MIB, 2),
    "memory.used": Field("memory_used_bytes", MIB, 16),
    "memory.free": Field("memory_free_bytes", MIB, 16),
    "utilization.gpu": Field("utilization_ratio", 0.01, 10),
    "temperature.gpu": Field("temperature_celsius", 1, 2),
    "power.draw": Field("power_watts", 1, 15),
    "clocks.sm": Field("sm_clock_hertz", 1e6, 60),
    "clocks.mem": Field("memory_clock_hertz", 1e6, 1),
}


def _ask(gpu: str, query: str) -> list[list[str]]:
    command = ["nvidia-smi", f"--id={gpu}", query, "--format=csv,noheader,nounits"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, check=False, timeout=30)
    except subprocess.TimeoutExpired:
        raise NearfitError("nvidia-smi gave no answer in 30 s. The driver may be hanging.") from None
    if result.returncode:
        raise NearfitError(f"'{' '.join(command)}' failed: {(result.stdout + result.stderr).strip()}")
    return [[cell.strip() for cell in line.split(",")] for line in result.stdout.splitlines() if "," in line]


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None  # It prints [N/A] and the like.


def identify(index: int) -> list[str]:
    """Returns the GPU's UUID and name, and the driver's version."""
    return _ask(str(index), "--query-gpu=uuid,name,driver_version")[0]


def device(uuid: str) -> dict[str, float | None]:
    return dict(zip(FIELDS, map(_number, _ask(uuid, f"--query-gpu={','.join(FIELDS)}")[0]), strict=True))


def processes(uuid: str) -> dict[int, float | None]:
    """Returns each process's GPU memory in MiB, by PID."""
    listed = _ask(uuid, "--query-compute-apps=pid,used_memory")
    return {int(pid): _number(mib) for pid, mib in listed if pid.isdigit()}
