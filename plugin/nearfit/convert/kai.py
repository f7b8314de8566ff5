"""What KAI Scheduler's annotations ask for."""

import re
from collections.abc import Mapping

from nearfit.convert.request import MOST_GPUS, MOST_MIB, GpuRequest, round_up_to_gib, share_note
from nearfit.convert.values import Note, Path, Unconvertible, text_of
from nearfit.model.errors import quote
from nearfit.model.quantities import parse_quantity
from nearfit.model.units import WHOLE_PERCENT

SCHEDULER = "kai-scheduler"
QUEUE_LABEL = "kai.scheduler/queue"

FRACTION = "gpu-fraction"
MEMORY = "gpu-memory"
DEVICES = "gpu-fraction-num-devices"
CONTAINER = "gpu-fraction-container-name"
REQUESTS = (FRACTION, MEMORY, DEVICES)
ANNOTATIONS = (*REQUESTS, CONTAINER)


def read_annotations(annotations: Mapping[str, object], at: Path, notes: list[Note]) -> GpuRequest:
    if FRACTION in annotations and MEMORY in annotations:
        raise Unconvertible((*at, MEMORY), f"the pod has both {FRACTION} and {MEMORY}. Keep one of them.")
    if FRACTION not in annotations and MEMORY not in annotations:
        raise Unconvertible((*at, DEVICES), f"{DEVICES} needs {FRACTION} or {MEMORY} beside it. Add one.")
    if text_of(annotations.get("mps")) == "true":
        notes.append(Note((*at, "mps"), "mps is not carried over. The node decides how a slice is enforced."))
    gpus = _number(annotations, at, DEVICES, MOST_GPUS, "GPUs") if DEVICES in annotations else 1
    if MEMORY in annotations:
        mib = _number(annotations, at, MEMORY, MOST_MIB, "MiB")
        return GpuRequest(gpus, round_up_to_gib(mib, (*at, MEMORY), notes))

    text, place = text_of(annotations[FRACTION]), (*at, FRACTION)
    percent = parse_quantity(text, WHOLE_PERCENT) if re.fullmatch(r"0?\.[0-9]{1,30}", text) else None
    if not percent:
        raise Unconvertible(place, f"{FRACTION} is {quote(text)}. Write a number between 0 and 1, as in 0.5.")
    if text.partition(".")[2][2:].strip("0"):
        notes.append(Note(place, f"{FRACTION}: {text} is rounded up to {percent}%."))
    if percent < WHOLE_PERCENT:
        notes.append(share_note(percent, place))
    return GpuRequest(gpus, percent=percent)


def _number(annotations: Mapping[str, object], at: Path, key: str, most: int, unit: str) -> int:
    text = text_of(annotations[key])
    if re.fullmatch("[0-9]{1,9}", text) and 1 <= int(text) <= most:
        return int(text)
    raise Unconvertible(
        (*at, key), f"{key} is {quote(text)}. Write a plain number of {unit} from 1 to {most}."
    )
