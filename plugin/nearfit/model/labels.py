"""What a node's labels say of its GPUs."""

import re

from nearfit.model import names
from nearfit.model.machine import Machine
from nearfit.model.units import GIB

_LONGEST_VALUE = 63


def node_labels(machine: Machine) -> dict[str, str] | None:
    """None until the driver has described a GPU, so that the labels do not flap when we restart."""
    if not any(gpu.listed for gpu in machine.gpus):
        return {} if machine.complete else None
    models = {_as_value(gpu.name) for gpu in machine.gpus} - {""}
    return {
        names.COUNT_LABEL: str(len(machine.gpus) + machine.nameless),
        names.MEMORY_LABEL: str(max(gpu.allocatable for gpu in machine.gpus) // GIB),
        names.MODEL_LABEL: "mixed" if len(models) > 1 else next(iter(models), "unknown"),
    }


def _as_value(text: str) -> str:
    return re.sub("[^A-Za-z0-9._]+", "-", text).strip("-._")[:_LONGEST_VALUE].rstrip("-._")
