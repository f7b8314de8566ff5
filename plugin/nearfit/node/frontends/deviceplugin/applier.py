"""Making grants real: the pin on the pod's cgroup, then the spec that lets its containers start."""

import logging
from collections.abc import Iterable

from nearfit.config.settings import Settings
from nearfit.host.cgroups import PodCgroup
from nearfit.kubelet.manager_state import Managers
from nearfit.model import names
from nearfit.model.state import Books, PodGrant
from nearfit.model.units import PodUid, in_gib, join_ids
from nearfit.node.enforcers.cpuset import Pins
from nearfit.node.frontends.deviceplugin.slice_specs import Specs
from nearfit.node.manager.pod_snapshot import Sighting
from nearfit.runtime.conditions import Problems

log = logging.getLogger(__name__)

_PINS_AT_A_TIME = 28


class Handover:
    def __init__(self, settings: Settings, specs: Specs, managers: Managers, problems: Problems) -> None:
        self._turns: list[PodUid] = []
        self._specs = specs
        self._pins = Pins(settings.host_root, managers, problems)
        self._problems = problems

    def apply(self, pod: PodUid, books: Books, sighting: Sighting) -> None:
        """Harmless to repeat."""
        grant = books.pods[pod]
        self._pin(books, grant, sighting.cgroups[pod])
        if claims := sighting.claims(pod):
            self._specs.write(grant, claims, books.machine)
        self._problems.set(("handover", pod), [])

    def apply_all(self, pods: Iterable[PodUid], books: Books, sighting: Sighting) -> None:
        for pod in pods:
            with self._problems.noting(("handover", pod)):
                self.apply(pod, books, sighting)

    def repair(self, books: Books, sighting: Sighting) -> None:
        """Puts back pins and specs that something else has changed or removed."""
        live, written = books.pods.keys() & sighting.cgroups.keys(), self._specs.pods()
        self.apply_all(live - written, books, sighting)
        # In turns, so that a full node costs no more than a half-empty one.
        turns = [pod for pod in dict.fromkeys([*self._turns, *live]) if pod in live and books.pods[pod].numa]
        self._turns = turns[_PINS_AT_A_TIME:] + turns[:_PINS_AT_A_TIME]
        for pod in written.intersection(turns[:_PINS_AT_A_TIME]):
            with self._problems.noting(("handover", pod)):
                if self._pin(books, books.pods[pod], sighting.cgroups[pod]):
                    log.warning("pinned pod %s to NUMA node %s again", pod, join_ids(books.pods[pod].numa))
        self._pins.forget_ended(books)
        self._problems.set("GPU memory", self._pins.missing_gpu_memory(books, sighting.cgroups))

    def tidy(self, books: Books) -> None:
        for pod in self._specs.last_listed() - books.pods.keys() - books.unaccounted:
            self._specs.remove(pod)
        self._problems.forget(lambda topic: isinstance(topic, tuple) and topic[1] not in books.pods)

    def _pin(self, books: Books, grant: PodGrant, cgroup: PodCgroup) -> bool:
        if not grant.numa:
            return False
        granted = sum(books.numa_pins[grant.pod].values())
        self._problems.set(("limit", grant.pod), [_limit_warning(grant.pod, granted, cgroup.memory_limit())])
        return self._pins.apply(books, grant.pod, cgroup)


def _limit_warning(pod: PodUid, granted: int, limit: int | None) -> str:
    if limit is not None and limit <= granted:
        return ""
    has = "no memory limit" if limit is None else f"a memory limit of {-(-limit >> 20)} MiB"
    return (
        f"Pod {pod} has {has}, so it can take more than its {in_gib(granted)} GiB from its NUMA node. "
        f"Give its containers memory limits that add up to no more than its {names.NUMA_MEMORY}."
    )
