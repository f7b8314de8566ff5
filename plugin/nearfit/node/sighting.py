"""One look at the node's pods, and what follows from it: who has ended, and who holds whole GPUs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from nearfit.core import names
from nearfit.core.books import Books, WholeGrant
from nearfit.core.units import GpuUuid, PodUid
from nearfit.host.cgroups import PodCgroup
from nearfit.kube.pods import NodePods
from nearfit.node.assignments import Assignments, Claims


@dataclass(frozen=True, slots=True)
class Sighting:
    cgroups: Mapping[PodUid, PodCgroup]
    assignments: Assignments | None
    """None if the kubelet's checkpoint is missing or unreadable, which says nothing of any pod."""
    boot_id: str
    in_grace: bool
    """Whether pods from before a reboot may still come back."""
    api: NodePods | None

    def claims(self, pod: PodUid) -> Claims:
        return self.assignments.pods.get(pod, {}) if self.assignments else {}

    def has_ended(self, pod: PodUid, last_boot: str | None = None) -> bool:
        dropped = self.assignments is not None and pod not in self.assignments.pods
        if pod in self.cgroups:
            return dropped and self.cgroups[pod].is_empty()
        if last_boot in (None, self.boot_id) or not self.in_grace or dropped:
            return True
        seen = self.api.get(pod) if self.api else None
        return seen is not None and seen.finished

    def ended(self, books: Books) -> set[PodUid]:
        granted = {pod for pod, grant in books.pods.items() if self.has_ended(pod, grant.boot_id)}
        return granted.union(filter(self.has_ended, (*books.waiting, *books.unaccounted)))

    def whole_grants(self, books: Books) -> tuple[WholeGrant, ...]:
        """The kubelet decides these, so they are copied from it. They end as other grants do."""
        grants = {(g.pod, g.container): g for g in books.whole if not self.has_ended(g.pod, g.boot_id)}
        for pod in self.cgroups:
            for container, claim in self.claims(pod).items():
                ids = claim.ids.get(names.WHOLE_GPU, ())
                if gpus := tuple(sorted(GpuUuid(id_) for id_ in ids if id_ in books.machine.gpu)):
                    grants[pod, container] = WholeGrant(pod, container, gpus)
        alive = (replace(g, boot_id=self.boot_id) if g.pod in self.cgroups else g for g in grants.values())
        return tuple(sorted(alive))

    def foreign_ids(self) -> Iterator[tuple[PodUid, str, str]]:
        """Each pod, resource and device ID that a live pod holds outside our counted resources."""
        for pod in self.cgroups:
            for claim in self.claims(pod).values():
                for resource, ids in claim.ids.items():
                    if resource not in names.COUNTED_RESOURCES:
                        yield from ((pod, resource, id_) for id_ in sorted(ids))
