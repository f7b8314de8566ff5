"""The scheduler's choice of GPUs and NUMA nodes, as a pod annotation. The node treats it as a preference."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from nearfit.model.allocation import Allocation
from nearfit.model.units import GpuUuid, NumaId

_LONGEST = 65_536


@dataclass(frozen=True, slots=True)
class Plan:
    gpus: Mapping[str, tuple[GpuUuid, ...]]
    """The GPUs of each container's slice, and under `nvidia.com/gpu` all the pod's whole GPUs."""
    numa: Mapping[NumaId, int] = field(default_factory=dict)

    @classmethod
    def of(cls, allocation: Allocation) -> "Plan":
        return cls({held.container: held.gpus for held in allocation.devices}, allocation.numa)


def write_plan(allocation: Allocation) -> str:
    plan = Plan.of(allocation)
    return json.dumps({"gpus": plan.gpus, "numa": plan.numa}, separators=(",", ":"))


def read_plan(text: str) -> Plan | None:
    """None if it cannot be read: the node then chooses, as it does without one."""
    try:
        found = json.loads(text) if len(text) <= _LONGEST else None
        gpus = {name: tuple(GpuUuid(str(uuid)) for uuid in uuids) for name, uuids in found["gpus"].items()}  # type: ignore[index]
        return Plan(gpus, {NumaId(int(node)): int(size) for node, size in found["numa"].items()})  # type: ignore[index]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError):
        return None
