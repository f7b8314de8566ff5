"""What is recorded about each container that asked for memory through QRM."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from nearfit.model.units import NumaId


class Level(StrEnum):
    SHARED = "shared_cores"
    DEDICATED = "dedicated_cores"
    RECLAIMED = "reclaimed_cores"
    SYSTEM = "system_cores"


class Role(StrEnum):
    INIT = "init"
    MAIN = "main"
    SIDECAR = "sidecar"
    POD = "pod"
    """The whole pod, until its main container is known. Like the kubelet, we name it by the pod's UID."""


@dataclass(frozen=True, slots=True)
class Knob:
    """A value for a file in the container's cgroup, for a field that the caller sets, or for both."""

    value: str
    controller: str = ""
    files: dict[str, str] = field(default_factory=dict)
    """The file's name under each version of cgroups, by `v1` and `v2`."""
    oci_property: str = ""


@dataclass(frozen=True, slots=True)
class Entry:
    """One container. If it has no charges, its NUMA nodes are not stored, but derived from the state."""

    namespace: str
    pod_name: str
    role: Role
    level: Level
    binding: bool = False
    exclusive: bool = False
    quantity: int = 0
    charges: dict[NumaId, int] = field(default_factory=dict)
    """The pod's bytes on each of its NUMA nodes. Only one entry of a bound pod has them."""
    follows_spec: bool = False
    """The caller will not report a resize, so the quantity follows the pod's spec."""
    knobs: dict[str, Knob] = field(default_factory=dict)

    @property
    def is_bound(self) -> bool:
        return self.binding and self.level in (Level.SHARED, Level.DEDICATED)


Entries = Mapping[str, Entry]
"""A pod's entries, by container."""


def holder(entries: Entries) -> tuple[str, Entry] | None:
    return next(((name, entry) for name, entry in entries.items() if entry.charges), None)
