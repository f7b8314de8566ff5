"""QRM's entries as the checkpoint has them. A change here is a change of its format."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated

import msgspec

from nearfit.model.allocation import Allocation
from nearfit.model.qrm import Entry, Knob, Level, Role
from nearfit.model.units import NumaId, PodUid

_Amount = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]


class _Knob(msgspec.Struct, omit_defaults=True):
    value: str
    controller: str = ""
    files: dict[str, str] = {}
    oci_property: str = ""


class _Entry(msgspec.Struct, omit_defaults=True):
    namespace: str
    pod_name: str
    role: Role
    level: Level
    binding: bool = False
    exclusive: bool = False
    quantity: _Amount = 0
    charges: dict[NumaId, _Amount] = {}
    follows_spec: bool = False
    knobs: dict[str, _Knob] = {}


Stored = dict[PodUid, dict[str, _Entry]]


def store(allocations: Mapping[PodUid, Allocation]) -> Stored:
    return msgspec.convert(
        {pod: found.qrm for pod, found in allocations.items()}, Stored, from_attributes=True
    )


def restore(stored: Stored) -> list[Allocation]:
    def entry(found: _Entry) -> Entry:
        knobs = {name: Knob(**msgspec.structs.asdict(knob)) for name, knob in found.knobs.items()}
        return replace(Entry(**msgspec.structs.asdict(found)), knobs=knobs)

    return [
        Allocation.of_qrm(pod, {name: entry(found) for name, found in entries.items()})
        for pod, entries in stored.items()
        if entries
    ]
