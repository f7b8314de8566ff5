"""One holder at a time for a whole GPU, although the kubelet chooses who gets it.

The kubelet frees a force-deleted pod's GPUs at once, while its processes may run on for their grace
period. `Allocate` then gives the newcomer a gate: a CDI name that is defined only when its turn has
come. The runtime does not create a container with an undefined name, and the kubelet keeps retrying.
"""

import re
from collections.abc import Callable, Iterator, Mapping

from google.protobuf.message import DecodeError

from nearfit._proto.deviceplugin import api_pb2 as api
from nearfit.config.device_plugin import DeliverySettings
from nearfit.host import cdi
from nearfit.host.files import Listing
from nearfit.model import names
from nearfit.model.allocation import WHOLE_GPUS, Allocation, DeviceShare
from nearfit.model.errors import NearfitError
from nearfit.model.state import NodeState
from nearfit.model.units import GpuUuid, PodUid
from nearfit.node.frontends.deviceplugin.kubelet_pods import KubeletPods
from nearfit.node.manager.transaction import Transaction

GATE_KIND = "nearfit.io/gate"
_FILE = re.compile(rf"{cdi.OUR_PREFIX}gate-([0-9a-f-]+)\.json")
_Obstacle = Callable[[PodUid, GpuUuid], str | None]


class Gates:
    """Decides who holds each whole GPU, and opens their gates. It runs on the thread that places pods."""

    def __init__(self, settings: DeliverySettings) -> None:
        self._dir = settings.cdi_dir
        self._files = Listing(self._dir)

    def sync(self, transaction: Transaction, pods: KubeletPods, obstacle: _Obstacle) -> None:
        """Records the kubelet's choices, except for those that must wait, and releases those that ended."""
        state = transaction.state
        known = state.of(WHOLE_GPUS)
        transaction.release(WHOLE_GPUS, [pod for pod, a in known.items() if pods.has_ended(pod, a.boot_id)])
        kept = transaction.state.of(WHOLE_GPUS)
        shares = {pod: {share.container: share for share in found.devices} for pod, found in kept.items()}
        gated, held_back = [], {}
        for pod, share in pods.whole_gpus(state.machine):
            name = None if share.container in shares.get(pod, ()) else _gate_of(pod, share, pods)
            if name is None or name in self._opened(pod):
                shares.setdefault(pod, {})[share.container] = share
            else:
                gated.append((pod, share))
        # A pod that has waited goes before one that has just come.
        for pod, share in sorted(gated, key=lambda found: found[0] not in state.held_back):
            if reason := next(_reasons_to_wait(pod, share, shares, state, obstacle), None):
                held_back[pod] = reason
            else:
                shares.setdefault(pod, {})[share.container] = share
        for pod, own in shares.items():
            boot_id = pods.boot_id if pod in pods.cgroups else kept[pod].boot_id
            transaction.restore(Allocation(pod, tuple(own.values()), boot_id=boot_id, source=WHOLE_GPUS))
        transaction.set_held_back(held_back)

    def open(self, state: NodeState, pods: KubeletPods) -> None:
        """Opens the gates of allocations that are in the checkpoint, and removes those of ended pods."""
        holders = state.of(WHOLE_GPUS)
        for pod, allocation in holders.items():
            # A CDI device must have an edit, and this one changes nothing.
            devices = [
                cdi.Device(
                    name, cdi.merge([], {cdi.GPU_UUIDS: _reply(pod, share, pods).envs.get(cdi.GPU_UUIDS, "")})
                )
                for share in allocation.devices
                if (name := _gate_of(pod, share, pods))
            ]
            if devices:
                cdi.write_spec(self._dir / _file_name(pod), cdi.Spec(cdi.OLDEST_VERSION, GATE_KIND, devices))
        for match in filter(None, map(_FILE.fullmatch, self._files.names())):
            if match[1] not in holders and pods.has_ended(PodUid(match[1])):
                (self._dir / match[0]).unlink(missing_ok=True)

    def _opened(self, pod: PodUid) -> set[str]:
        """A container may be running behind an open gate, whatever the checkpoint says."""
        try:
            return {device.name for device in cdi.read_spec(self._dir / _file_name(pod)).devices}
        except NearfitError:
            return set()


def _file_name(pod: PodUid) -> str:
    return f"{cdi.OUR_PREFIX}gate-{pod}.json"


def _reply(pod: PodUid, share: DeviceShare, pods: KubeletPods) -> api.ContainerAllocateResponse:
    held = pods.devices(pod).get(share.container)
    try:
        return api.ContainerAllocateResponse.FromString(
            held.replies.get(names.WHOLE_GPU, b"") if held else b""
        )
    except DecodeError:
        return api.ContainerAllocateResponse()


def _gate_of(pod: PodUid, share: DeviceShare, pods: KubeletPods) -> str | None:
    found = (device.name.partition("=") for device in _reply(pod, share, pods).cdi_devices)
    return next((name for kind, _, name in found if kind == GATE_KIND), None)


def _reasons_to_wait(
    pod: PodUid,
    share: DeviceShare,
    holders: Mapping[PodUid, Mapping[str, DeviceShare]],
    state: NodeState,
    obstacle: _Obstacle,
) -> Iterator[str]:
    for uuid in share.gpus:
        others = [other for other, own in holders.items() if any(uuid in s.gpus for s in own.values())]
        others += [found.pod for found in state.all_allocations() if uuid in found.loads]
        for other in others:
            if other != pod:
                yield (
                    f"waiting for its GPU to be free: pod {other} still has processes on GPU "
                    f"{state.machine.gpu[uuid].index}. It starts once they have ended."
                )
        if cause := obstacle(pod, uuid):
            yield f"waiting for the toolkit. {cause}"
