"""What `Allocate` answers for whole GPUs. It reads a snapshot, so that it never waits for the manager."""

import secrets
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from nearfit.host.cgroups import PodCgroup
from nearfit.model.allocation import WHOLE_GPUS
from nearfit.model.errors import NearfitError
from nearfit.model.state import NodeState
from nearfit.model.units import GpuUuid, PodUid
from nearfit.node.frontends.deviceplugin.gates import GATE_KIND
from nearfit.node.frontends.deviceplugin.kubelet_pods import KubeletPods
from nearfit.node.frontends.deviceplugin.whole_specs import Defined, whole_cdi_name

# Two calls this close together are for the containers of one pod. No pod is replaced so quickly.
_SAME_POD_SECONDS = 0.5
# After this long, an admitted pod has its cgroup, so a reconciliation will have seen it.
_SEEN_SECONDS = 5


class OutOfUse(NearfitError):
    pass


@dataclass(frozen=True, slots=True)
class WholeGpuSnapshot:
    """What `Allocate` needs to know, as of the last reconciliation."""

    taken: float = 0
    defined: Defined = field(default_factory=Defined)
    offered: frozenset[GpuUuid] = frozenset()
    """The GPUs that a new pod may be given. Others are listed as healthy only while a pod holds them."""
    holders: Mapping[GpuUuid, Mapping[PodUid, PodCgroup]] = field(default_factory=dict)
    state: NodeState = field(default_factory=NodeState)

    @classmethod
    def of(
        cls, state: NodeState, pods: KubeletPods | None, defined: Defined, taken: float
    ) -> "WholeGpuSnapshot":
        holders: dict[GpuUuid, dict[PodUid, PodCgroup]] = {}
        if pods:
            recorded = (
                (pod, share) for pod, found in state.of(WHOLE_GPUS).items() for share in found.devices
            )
            for pod, share in (*recorded, *pods.whole_gpus(state.machine)):
                for uuid in share.gpus if pod in pods.cgroups else ():
                    holders.setdefault(uuid, {})[pod] = pods.cgroups[pod]
        offered = frozenset(
            gpu.uuid for gpu in state.machine.gpus if gpu.can_be_whole and not gpu.unavailable
        )
        return cls(taken, defined, offered, holders, state)

    def known_holders(self, uuid: GpuUuid) -> set[PodUid]:
        """These include a pod that has an allocation but no cgroup, as after a reboot."""
        return self.state.whole_holders(uuid).union(self.holders.get(uuid, ()))

    def occupied(self, uuids: Collection[str]) -> dict[str, PodUid]:
        """The GPUs whose last holder still has processes. It reads cgroups, so keep it off the loop."""
        return {
            uuid: pod
            for uuid, pods in self.holders.items()
            if uuid in uuids
            for pod, cgroup in pods.items()
            if not cgroup.is_empty()
        }


class _Reply(NamedTuple):
    time: float
    holders_before: frozenset[PodUid]


class Admission:
    """The CDI names in each reply to `Allocate`. It runs on the event loop, and touches no file."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._last: dict[GpuUuid, _Reply] = {}

    def cdi_names(
        self, snapshot: WholeGpuSnapshot, uuids: list[GpuUuid], occupied: Mapping[str, str]
    ) -> list[str]:
        """`occupied` says who still has processes on each GPU that is not free."""
        defined, now = snapshot.defined, self._clock()
        for uuid in () if defined.cdi_works else uuids:
            if uuid in occupied:
                raise OutOfUse(
                    f"{occupied[uuid]} still has processes on {uuid}, and without CDI this pod cannot be "
                    "made to wait for them. Create it again once they have ended."
                )
            if uuid in defined.obstacles:
                raise OutOfUse(f"{uuid} would not reach the container. {defined.obstacles[uuid]}")
        must_wait = defined.cdi_works and any(
            uuid in occupied or uuid in defined.obstacles or self._has_unseen_holder(snapshot, uuid, now)
            for uuid in uuids
        )
        self._last |= {uuid: _Reply(now, frozenset(snapshot.holders.get(uuid, ()))) for uuid in uuids}
        shared = [whole_cdi_name(uuid) for uuid in uuids] if defined.by_cdi.intersection(uuids) else []
        return [*shared, f"{GATE_KIND}=waiting-for-its-gpu-{secrets.token_hex(8)}"] if must_wait else shared

    def _has_unseen_holder(self, snapshot: WholeGpuSnapshot, uuid: GpuUuid, now: float) -> bool:
        """Whether the GPU went to a pod that reconciliation has yet to see, as when the disk is slow."""
        last = self._last.get(uuid)
        return (
            last is not None
            and now - last.time > _SAME_POD_SECONDS
            and snapshot.taken - last.time < _SEEN_SECONDS
            and last.holders_before.issuperset(snapshot.holders.get(uuid, ()))
        )
