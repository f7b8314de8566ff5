"""Making grants real: the pin on the pod's cgroup, then the spec that lets its containers start."""

import logging
from collections.abc import Iterable

from nearfit.config.host import HostSettings
from nearfit.host.cgroups import PodCgroup
from nearfit.kubelet.manager_state import KubeletManagerState
from nearfit.model import names
from nearfit.model.state import Allocation, NodeState
from nearfit.model.units import PodUid, in_gib, join_ids
from nearfit.node.enforcers.cpuset import Pins
from nearfit.node.frontends.deviceplugin.slice_specs import SliceSpecs
from nearfit.node.manager.pod_snapshot import PodSnapshot
from nearfit.runtime.conditions import Conditions

log = logging.getLogger(__name__)

_PINS_AT_A_TIME = 28


class AllocationApplier:
    def __init__(
        self, settings: HostSettings, specs: SliceSpecs, managers: KubeletManagerState, conditions: Conditions
    ) -> None:
        self._turns: list[PodUid] = []
        self._specs = specs
        self._pins = Pins(settings.host_root, managers, conditions)
        self._conditions = conditions

    def apply(self, pod: PodUid, state: NodeState, snapshot: PodSnapshot) -> None:
        """Harmless to repeat."""
        allocation = state.pods[pod]
        self._pin(state, allocation, snapshot.cgroups[pod])
        if claims := snapshot.claims(pod):
            self._specs.write(allocation, claims, state.machine)
        self._conditions.set(("handover", pod), [])

    def apply_all(self, pods: Iterable[PodUid], state: NodeState, snapshot: PodSnapshot) -> None:
        for pod in pods:
            with self._conditions.noting(("handover", pod)):
                self.apply(pod, state, snapshot)

    def repair(self, state: NodeState, snapshot: PodSnapshot) -> None:
        """Puts back pins and specs that something else has changed or removed."""
        live, written = state.pods.keys() & snapshot.cgroups.keys(), self._specs.pods()
        self.apply_all(live - written, state, snapshot)
        # In turns, so that a full node costs no more than a half-empty one.
        turns = [pod for pod in dict.fromkeys([*self._turns, *live]) if pod in live and state.pods[pod].numa]
        self._turns = turns[_PINS_AT_A_TIME:] + turns[:_PINS_AT_A_TIME]
        for pod in written.intersection(turns[:_PINS_AT_A_TIME]):
            with self._conditions.noting(("handover", pod)):
                if self._pin(state, state.pods[pod], snapshot.cgroups[pod]):
                    log.warning("pinned pod %s to NUMA node %s again", pod, join_ids(state.pods[pod].numa))
        self._pins.forget_ended(state)
        self._conditions.set("GPU memory", self._pins.missing_gpu_memory(state, snapshot.cgroups))

    def tidy(self, state: NodeState) -> None:
        for pod in self._specs.last_listed() - state.pods.keys() - state.unaccounted:
            self._specs.remove(pod)
        self._conditions.forget(lambda topic: isinstance(topic, tuple) and topic[1] not in state.pods)

    def _pin(self, state: NodeState, allocation: Allocation, cgroup: PodCgroup) -> bool:
        if not allocation.numa:
            return False
        granted = sum(state.numa_pins[allocation.pod].values())
        self._conditions.set(
            ("limit", allocation.pod), [_limit_warning(allocation.pod, granted, cgroup.memory_limit())]
        )
        return self._pins.apply(state, allocation.pod, cgroup)


def _limit_warning(pod: PodUid, granted: int, limit: int | None) -> str:
    if limit is not None and limit <= granted:
        return ""
    has = "no memory limit" if limit is None else f"a memory limit of {-(-limit >> 20)} MiB"
    return (
        f"Pod {pod} has {has}, so it can take more than its {in_gib(granted)} GiB from its NUMA node. "
        f"Give its containers memory limits that add up to no more than its {names.NUMA_MEMORY}."
    )
