"""The node's pods at one moment, as the manager hands them to front ends and enforcers."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from nearfit.host.cgroups import PodCgroup
from nearfit.kube.pods import NodePods
from nearfit.model.units import PodUid


@dataclass(frozen=True, slots=True)
class PodSnapshot:
    cgroups: Mapping[PodUid, PodCgroup]
    boot_id: str
    in_grace: bool
    """Whether pods from before a reboot may still come back."""
    api: NodePods | None
    starting: Collection[tuple[PodUid, str]] = ()
    """The containers whose start is waiting for this sync."""
