"""Gives placement each pod's latest measured GPU memory."""

from collections import Counter

from nearfit.exporter.usage import GpuUse, Usage
from nearfit.model.units import GpuUuid, PodUid
from nearfit.placement.unallocated import MemoryUse


def memory_use(usage: Usage) -> dict[GpuUuid, MemoryUse]:
    """A GPU with no current reading is left out."""
    return {uuid: _of(use) for uuid, use in usage.latest.items() if usage.is_current(use)}


def _of(use: GpuUse) -> MemoryUse:
    by_pod: Counter[PodUid | None] = Counter()
    for owner, processes in use.by_owner.items() if use.reading.processes_reliable else ():
        by_pod[owner.pod] += sum(process.memory or 0 for process in processes)
    just_ended = 0 if use.has_hidden_processes else sum(process.memory or 0 for process in use.unresolved)
    used, free = (int(use.reading.values.get(f"memory_{name}_bytes", 0)) for name in ("used", "free"))
    return MemoryUse(used - just_ended, by_pod, free + just_ended)
