"""One holder at a time for a whole GPU, although the kubelet chooses who gets it.

The kubelet frees a force-deleted pod's GPUs at once, while its processes may run on for their grace
period. `Allocate` then gives the newcomer a gate: a CDI name that is defined only when its turn has
come. The runtime does not create a container with an undefined name, and the kubelet keeps retrying.
"""

import re
import secrets
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from google.protobuf.message import DecodeError

from nearfit._proto.deviceplugin import api_pb2 as api
from nearfit.config.device_plugin import DeliverySettings
from nearfit.host import cdi
from nearfit.host.cgroups import PodCgroup
from nearfit.host.files import Listing
from nearfit.model import names
from nearfit.model.errors import NearfitError
from nearfit.model.machine import Pool
from nearfit.model.state import NodeState, WholeGrant
from nearfit.model.units import GpuUuid, PodUid
from nearfit.node.frontends.deviceplugin.whole_specs import Defined, whole_cdi_name
from nearfit.node.manager.pod_snapshot import PodSnapshot

_KIND = "nearfit.io/gate"
_FILE = re.compile(rf"{cdi.OUR_PREFIX}gate-([0-9a-f-]+)\.json")
# The kubelet asks for all of a pod's containers in a row, and no pod is replaced so quickly.
_SAME_POD_SECONDS = 0.5
# By then a pod that was admitted has its cgroup, and so has been seen.
_SEEN_SECONDS = 5

_Obstacle = Callable[[PodUid, GpuUuid], str | None]


class OutOfUse(NearfitError):
    pass


class Gates:
    """Decides who holds each whole GPU, and opens their gates. It runs on the thread that places pods."""

    def __init__(self, settings: DeliverySettings) -> None:
        self._dir = settings.cdi_dir
        self._files = Listing(self._dir)

    def settle(self, state: NodeState, snapshot: PodSnapshot, obstacle: _Obstacle) -> NodeState:
        """Copies the kubelet's allocations, but for those that must wait. They end as other grants do."""
        grants = {(g.pod, g.container): g for g in state.whole if not snapshot.has_ended(g.pod, g.boot_id)}
        gated, held_back = [], {}
        for claim in snapshot.whole_claims(state):
            name = None if (claim.pod, claim.container) in grants else _gate_of(claim, snapshot)
            if name is None or name in self._opened(claim.pod):
                grants[claim.pod, claim.container] = claim
            else:
                gated.append(claim)
        # A pod that has waited goes before one that has just come.
        for claim in sorted(gated, key=lambda claim: claim.pod not in state.held_back):
            if reason := next(_reasons_to_wait(claim, grants.values(), state, obstacle), None):
                held_back[claim.pod] = reason
            else:
                grants[claim.pod, claim.container] = claim
        alive = (
            replace(g, boot_id=snapshot.boot_id) if g.pod in snapshot.cgroups else g for g in grants.values()
        )
        whole = tuple(sorted(alive))
        if (whole, held_back) == (state.whole, state.held_back):
            return state
        return replace(state, whole=whole, held_back=held_back)

    def open(self, state: NodeState, snapshot: PodSnapshot) -> None:
        """For allocations that are in the checkpoint already. It also removes the gates of ended pods."""
        wanted: dict[PodUid, list[cdi.Device]] = {}
        for allocation in state.whole:
            if name := _gate_of(allocation, snapshot):
                edits = cdi.merge([], {cdi.GPU_UUIDS: _uuids_in_reply(allocation, snapshot)})
                wanted.setdefault(allocation.pod, []).append(cdi.Device(name, edits))
        for pod, devices in wanted.items():
            cdi.write_spec(self._dir / _file_name(pod), cdi.Spec(cdi.OLDEST_VERSION, _KIND, devices))
        holders = {allocation.pod for allocation in state.whole}
        for match in filter(None, map(_FILE.fullmatch, self._files.names())):
            if match[1] not in holders and snapshot.has_ended(PodUid(match[1])):
                (self._dir / match[0]).unlink(missing_ok=True)

    def _opened(self, pod: PodUid) -> set[str]:
        """A container may be running behind an open gate, whatever the checkpoint says."""
        try:
            return {device.name for device in cdi.read_spec(self._dir / _file_name(pod)).devices}
        except NearfitError:
            return set()


def _file_name(pod: PodUid) -> str:
    return f"{cdi.OUR_PREFIX}gate-{pod}.json"


def _reply(allocation: WholeGrant, snapshot: PodSnapshot) -> api.ContainerAllocateResponse:
    claim = snapshot.claims(allocation.pod).get(allocation.container)
    try:
        return api.ContainerAllocateResponse.FromString(
            claim.replies.get(names.WHOLE_GPU, b"") if claim else b""
        )
    except DecodeError:
        return api.ContainerAllocateResponse()


def _gate_of(allocation: WholeGrant, snapshot: PodSnapshot) -> str | None:
    found = (device.name.partition("=") for device in _reply(allocation, snapshot).cdi_devices)
    return next((name for kind, _, name in found if kind == _KIND), None)


def _uuids_in_reply(allocation: WholeGrant, snapshot: PodSnapshot) -> str:
    """A CDI device must have an edit, and this one changes nothing."""
    return _reply(allocation, snapshot).envs.get(cdi.GPU_UUIDS, "")


def _reasons_to_wait(
    claim: WholeGrant, grants: Collection[WholeGrant], state: NodeState, obstacle: _Obstacle
) -> Iterator[str]:
    for uuid in claim.gpus:
        others = [allocation.pod for allocation in grants if uuid in allocation.gpus]
        others += [pod for pod, allocation in state.pods.items() if uuid in allocation.loads]
        for pod in others:
            if pod != claim.pod:
                yield (
                    f"waiting for its GPU to be free: pod {pod} still has processes on GPU "
                    f"{state.machine.gpu[uuid].index}. It starts once they have ended."
                )
        if cause := obstacle(claim.pod, uuid):
            yield f"waiting for the toolkit. {cause}"


@dataclass(frozen=True, slots=True)
class Terms:
    """What `Allocate` needs to know, as of the last reconciliation."""

    taken: float = 0
    defined: Defined = field(default_factory=Defined)
    offered: frozenset[GpuUuid] = frozenset()
    """Other GPUs are listed only for as long as a pod holds them."""
    holders: Mapping[GpuUuid, Mapping[PodUid, PodCgroup]] = field(default_factory=dict)
    used: frozenset[GpuUuid] = frozenset()
    """Their memory is in use with no allocation."""

    @classmethod
    def of(cls, state: NodeState, snapshot: PodSnapshot | None, defined: Defined, taken: float) -> "Terms":
        holders: dict[GpuUuid, dict[PodUid, PodCgroup]] = {}
        if snapshot:
            for allocation in (*state.whole, *snapshot.whole_claims(state)):
                for uuid in allocation.gpus if allocation.pod in snapshot.cgroups else ():
                    holders.setdefault(uuid, {})[allocation.pod] = snapshot.cgroups[allocation.pod]
        offered = frozenset(gpu.uuid for gpu in state.machine.gpus if gpu.pool is Pool.WHOLE)
        return cls(taken, defined, offered, holders, frozenset(state.unallocated_use))

    def occupied(self, uuids: Collection[str]) -> dict[str, PodUid]:
        """Those whose last holder still has processes. It reads cgroups, so it is not for the event loop."""
        return {
            uuid: pod
            for uuid, pods in self.holders.items()
            if uuid in uuids
            for pod, cgroup in pods.items()
            if not cgroup.is_empty()
        }


class _Allocation(NamedTuple):
    time: float
    holders_before: frozenset[PodUid]


class Admission:
    """The CDI names in each reply to `Allocate`. It runs on the event loop, and touches no file."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._last: dict[GpuUuid, _Allocation] = {}

    def cdi_names(self, terms: Terms, uuids: list[GpuUuid], occupied: Mapping[str, PodUid]) -> list[str]:
        defined, now = terms.defined, self._clock()
        for uuid in () if defined.cdi_works else uuids:
            if uuid in occupied:
                raise OutOfUse(
                    f"pod {occupied[uuid]} still has processes on {uuid}, and without CDI this pod cannot be "
                    "made to wait for them. Create it again once they have ended."
                )
            if uuid in defined.obstacles:
                raise OutOfUse(f"{uuid} would not reach the container. {defined.obstacles[uuid]}")
        must_wait = defined.cdi_works and any(
            uuid in occupied or uuid in defined.obstacles or self._has_unseen_holder(terms, uuid, now)
            for uuid in uuids
        )
        self._last |= {uuid: _Allocation(now, frozenset(terms.holders.get(uuid, ()))) for uuid in uuids}
        shared = [whole_cdi_name(uuid) for uuid in uuids] if defined.by_cdi.intersection(uuids) else []
        return [*shared, f"{_KIND}=waiting-for-its-gpu-{secrets.token_hex(8)}"] if must_wait else shared

    def _has_unseen_holder(self, terms: Terms, uuid: GpuUuid, now: float) -> bool:
        """Reconciliation may be behind, as when the disk is slow."""
        last = self._last.get(uuid)
        return (
            last is not None
            and now - last.time > _SAME_POD_SECONDS
            and terms.taken - last.time < _SEEN_SECONDS
            and last.holders_before.issuperset(terms.holders.get(uuid, ()))
        )
