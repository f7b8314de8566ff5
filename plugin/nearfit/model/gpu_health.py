"""What the node's condition says of its GPUs."""

from typing import NamedTuple

from nearfit.model.errors import printable
from nearfit.model.machine import Machine, Pool

_LONGEST_MESSAGE = 1024


class Health(NamedTuple):
    status: str
    reason: str
    message: str


UNKNOWN = Health("Unknown", "DriverNotAnswering", "NVML has not answered for every GPU.")


def is_described(hardware: Machine) -> bool:
    """Whether NVML has answered for each GPU that it counts, or has failed."""
    return hardware.complete or hardware.missing is not None


def is_settled(hardware: Machine) -> bool:
    """Whether each GPU's health is known too. `hardware` is the machine as the inventory gives it."""
    # The inventory withholds a GPU only for MIG mode, which puts it in no pool, or for lack of a reading.
    return is_described(hardware) and not any(
        gpu.cordoned and gpu.pool is not Pool.NONE for gpu in hardware.gpus
    )


def gpu_health(hardware: Machine) -> Health | None:
    """None while no GPU is known to be bad, and some GPU is not yet known to be healthy."""
    faulty = [gpu for gpu in hardware.gpus if gpu.fault]
    problems = [f"GPU {gpu.index} ({gpu.uuid}) is unhealthy: {gpu.fault}." for gpu in faulty]
    if hardware.nameless and is_described(hardware):
        problems.append(f"The driver cannot read {hardware.nameless} of the GPUs that it counts.")
    reason = "GpuUnhealthy" if problems else "GpuMissing"
    if hardware.missing and hardware.missing.count:
        problems.append(hardware.missing.describe())
    if problems:
        return Health("False", reason, printable(" ".join(problems))[:_LONGEST_MESSAGE])
    if not is_settled(hardware):
        return None
    if not hardware.gpus:
        return Health("True", "NoGpus", "The node has no GPU.")
    return Health("True", "GpusHealthy", "Every GPU is healthy.")
