"""The node's pods with the device IDs that the kubelet gave them, and which of them have ended."""

from collections.abc import Iterator
from dataclasses import dataclass

from nearfit.kubelet.device_checkpoint import DeviceCheckpoint, PodDevices
from nearfit.model import names
from nearfit.model.allocation import DeviceShare
from nearfit.model.machine import Machine
from nearfit.model.units import GpuUuid, PodUid
from nearfit.node.manager.pod_snapshot import PodSnapshot


@dataclass(frozen=True, slots=True)
class KubeletPods(PodSnapshot):
    checkpoint: DeviceCheckpoint | None = None
    """None if the kubelet's checkpoint is missing or unreadable, which says nothing about any pod."""

    @classmethod
    def of(cls, pods: PodSnapshot, checkpoint: DeviceCheckpoint | None) -> "KubeletPods":
        return cls(pods.cgroups, pods.boot_id, pods.in_grace, pods.api, pods.starting, checkpoint)

    def devices(self, pod: PodUid) -> PodDevices:
        return self.checkpoint.devices(pod) if self.checkpoint else {}

    def has_ended(self, pod: PodUid, last_boot: str | None = None) -> bool:
        dropped = self.checkpoint is not None and pod not in self.checkpoint.pods
        if pod in self.cgroups:
            return dropped and self.cgroups[pod].is_empty()
        if last_boot in (None, self.boot_id) or not self.in_grace or dropped:
            return True
        seen = self.api.get(pod) if self.api else None
        return seen is not None and seen.finished

    def whole_gpus(self, machine: Machine) -> Iterator[tuple[PodUid, DeviceShare]]:
        """What the kubelet has given the containers of live pods as `nvidia.com/gpu`."""
        for pod, container, resource, ids in self._uncounted():
            gpus = sorted(GpuUuid(id_) for id_ in ids if id_ in machine.gpu)
            if gpus and resource == names.WHOLE_GPU:
                yield pod, DeviceShare.of_whole(container, gpus)

    def foreign_ids(self) -> Iterator[tuple[PodUid, str, str]]:
        """Each pod, resource and device ID that a live pod holds outside our counted resources."""
        return ((pod, resource, id_) for pod, _, resource, ids in self._uncounted() for id_ in sorted(ids))

    def _uncounted(self) -> list[tuple[PodUid, str, str, frozenset[str]]]:
        """Sorted, because the kubelet writes them in any order."""
        held = self.checkpoint.uncounted if self.checkpoint else ()
        return sorted(entry for entry in held if entry[0] in self.cgroups)
