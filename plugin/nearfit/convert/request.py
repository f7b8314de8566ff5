"""One container's GPUs, in terms that belong to no scheduler and no API."""

from dataclasses import dataclass

from nearfit.convert.values import Note, Path
from nearfit.model import names
from nearfit.model.units import GIB, MIB, WHOLE_PERCENT

MOST_GPUS = 1000
MOST_MIB = 999_999
"""No GPU is this large, so a larger amount was written with a unit such as Mi or G."""


@dataclass(frozen=True, slots=True)
class GpuRequest:
    """Amounts are for each GPU. Without `memory_gib`, the percent is also the share of memory."""

    gpus: int
    memory_gib: int = 0
    percent: int = 0

    @property
    def is_slice(self) -> bool:
        return self.gpus > 0 and (self.memory_gib > 0 or self.percent < WHOLE_PERCENT)

    def as_resources(self) -> dict[str, int]:
        amounts = {names.WHOLE_GPU: self.gpus}
        if self.is_slice:
            amounts = {
                names.GPU_COUNT: self.gpus if self.gpus > 1 else 0,
                names.GPU_MEMORY: self.gpus * self.memory_gib,
                names.GPU_PERCENT: self.gpus * self.percent,
            }
        return {name: amount for name, amount in amounts.items() if amount}


def round_up_to_gib(mib: int, at: Path, notes: list[Note]) -> int:
    gib = -(-mib * MIB // GIB)
    if gib * GIB != mib * MIB:
        notes.append(Note(at, f"{at[-1]}: {mib} MiB is rounded up to {gib} GiB on each GPU."))
    return gib


def share_note(percent: int, at: Path) -> Note:
    return Note(
        at,
        f"{at[-1]} becomes {percent}% of each GPU's compute and memory. The node rounds that memory down to "
        f"a whole GiB; if the workload needs all of it, add {names.GPU_MEMORY}.",
    )
