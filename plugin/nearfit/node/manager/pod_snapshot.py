"""One look at the node's pods, and what follows from it: who has ended, and who holds whole GPUs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from nearfit.host.cgroups import PodCgroup
from nearfit.kube.pods import NodePods
from nearfit.kubelet.device_checkpoint import DeviceCheckpoint, PodDevices
from nearfit.model import names
from nearfit.model.state import NodeState, WholeGrant
from nearfit.model.units import GpuUuid, PodUid


@dataclass(frozen=True, slots=True)
class PodSnapshot:
    cgroups: Mapping[PodUid, PodCgroup]
    assignments: DeviceCheckpoint | None
    """None if the kubelet's checkpoint is missing or unreadable, which says nothing of any pod."""
    boot_id: str
    in_grace: bool
    """Whether pods from before a reboot may still come back."""
    api: NodePods | None

    def claims(self, pod: PodUid) -> PodDevices:
        return self.assignments.claims(pod) if self.assignments else {}

    def has_ended(self, pod: PodUid, last_boot: str | None = None) -> bool:
        dropped = self.assignments is not None and pod not in self.assignments.pods
        if pod in self.cgroups:
            return dropped and self.cgroups[pod].is_empty()
        if last_boot in (None, self.boot_id) or not self.in_grace or dropped:
            return True
        seen = self.api.get(pod) if self.api else None
        return seen is not None and seen.finished

    def ended(self, state: NodeState) -> set[PodUid]:
        doubtful = state.pods.keys() - self.cgroups.keys()
        doubtful |= state.pods.keys() - self.assignments.pods if self.assignments else set()
        granted = {pod for pod in doubtful if self.has_ended(pod, state.pods[pod].boot_id)}
        return granted.union(filter(self.has_ended, (*state.waiting, *state.unaccounted)))

    def whole_claims(self, state: NodeState) -> Iterator[WholeGrant]:
        """What the kubelet has allocated to live pods as `nvidia.com/gpu`."""
        for pod, container, resource, ids in self._uncounted():
            gpus = tuple(sorted(GpuUuid(id_) for id_ in ids if id_ in state.machine.gpu))
            if gpus and resource == names.WHOLE_GPU:
                yield WholeGrant(pod, container, gpus)

    def foreign_ids(self) -> Iterator[tuple[PodUid, str, str]]:
        """Each pod, resource and device ID that a live pod holds outside our counted resources."""
        return ((pod, resource, id_) for pod, _, resource, ids in self._uncounted() for id_ in sorted(ids))

    def _uncounted(self) -> list[tuple[PodUid, str, str, frozenset[str]]]:
        """In one order, whichever the kubelet wrote them in."""
        held = self.assignments.uncounted if self.assignments else ()
        return sorted(entry for entry in held if entry[0] in self.cgroups)
