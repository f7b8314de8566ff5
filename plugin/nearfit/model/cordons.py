"""Which GPUs the node's cordon annotation names."""

from collections.abc import Iterable, Sequence

from nearfit.model.errors import NearfitError, quote
from nearfit.model.machine import Gpu
from nearfit.model.names import CORDONED_GPUS

LONGEST_ANNOTATION = 4096
_MOST_SHOWN = 3


def parse_cordons(annotation: str) -> tuple[str, ...]:
    """The distinct entries, as they were written."""
    if len(annotation) > LONGEST_ANNOTATION:
        raise NearfitError(
            f"The node's {CORDONED_GPUS} annotation has {len(annotation)} characters, and the limit is "
            f"{LONGEST_ANNOTATION}, so the cordons stay as they were. Shorten it."
        )
    return tuple(dict.fromkeys(annotation.replace(",", " ").split()))


def names_gpu(entry: str, gpu: Gpu) -> bool:
    return entry.lower() in (gpu.uuid.lower(), str(gpu.index).zfill(len(entry)))


def unmatched_warning(entries: Iterable[str], gpus: Sequence[Gpu]) -> str:
    """Empty if every entry names a GPU."""
    unmatched = [entry for entry in entries if not any(names_gpu(entry, gpu) for gpu in gpus)]
    if not unmatched:
        return ""
    shown = ", ".join(map(quote, unmatched[:_MOST_SHOWN]))
    more = f" and {len(unmatched) - _MOST_SHOWN} more" if len(unmatched) > _MOST_SHOWN else ""
    return (
        f"The node's {CORDONED_GPUS} annotation has entries that name none of its GPUs, and that cordon "
        f"nothing: {shown}{more}. Use the indexes or UUIDs that 'nvidia-smi -L' lists."
    )
