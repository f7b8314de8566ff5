"""Noticing NVIDIA's DRA driver, which allocates GPUs without the kubelet's device manager."""

import re

import msgspec

from nearfit.config.host import HostSettings
from nearfit.host.cgroups import Cgroups
from nearfit.host.files import ParsedFile, list_names
from nearfit.kube.pods import NodePods
from nearfit.kube.resource_slices import ResourceSlices
from nearfit.kubelet.sockets import listener
from nearfit.model.errors import NearfitError
from nearfit.model.machine import Machine
from nearfit.model.units import GpuUuid, PodUid
from nearfit.runtime.tasks import TaskRunner

# Its other half, compute-domain.nvidia.com, allocates no GPU and is meant to run beside a device plugin.
DRIVER = "gpu.nvidia.com"
_SOCKET = re.compile(rf"{re.escape(DRIVER)}(-.*)?\.sock")


class _Claim(msgspec.Struct):
    pods: dict[PodUid, msgspec.Raw] | None = msgspec.field(name="PodUIDs", default=None)
    drivers: dict[str, msgspec.Raw] | None = msgspec.field(name="DriverState", default=None)


class _Claims(msgspec.Struct):
    claims: list[_Claim] | None = msgspec.field(name="ClaimInfoStateList", default=None)


class _Checkpoint(msgspec.Struct):
    data: str = msgspec.field(name="Data", default="{}")


def _pods_with_claims(content: bytes) -> set[PodUid]:
    """From the kubelet's record of prepared claims. Most nodes have no use for it, so damage is ignored."""
    try:
        claims = msgspec.json.decode(msgspec.json.decode(content, type=_Checkpoint).data, type=_Claims).claims
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return set()
    return {pod for claim in claims or () if DRIVER in (claim.drivers or ()) for pod in claim.pods or ()}


class DraDriver:
    def __init__(self, settings: HostSettings, api: NodePods | None, tasks: TaskRunner) -> None:
        self._registry = settings.kubelet_dir / "plugins_registry"
        self._claims = ParsedFile(settings.kubelet_dir / "dra_manager_state", _pods_with_claims)
        self._cgroups = Cgroups(settings.cgroup_root)
        self._api, self._tasks = api, tasks
        self._slices: ResourceSlices | None = None
        self._advertised: set[str] = set()

    def gpus(self, machine: Machine) -> frozenset[GpuUuid]:
        """The GPUs that the driver advertises, or all GPUs while its ResourceSlices do not say which."""
        if not machine.gpus or not (self._is_registered() or self._has_running_pods()):
            self._advertised = set()
            return frozenset()
        if self._api and not self._slices:
            self._slices = ResourceSlices(self._api.server, self._api.node_name, DRIVER)
            self._slices.start(self._tasks)
        if (uuids := self._slices.uuids() if self._slices else None) is None:
            return frozenset(machine.gpu)
        # A GPU that leaves the slices may still be claimed. The kubelet deletes a stopped driver's slices.
        self._advertised |= uuids
        return frozenset(uuid for uuid in machine.gpu if uuid in self._advertised or not self._advertised)

    def _is_registered(self) -> bool:
        sockets = filter(_SOCKET.fullmatch, list_names(self._registry))
        return any(listener(self._registry / name) is not None for name in sockets)

    def _has_running_pods(self) -> bool:
        """The kubelet keeps a claim until the driver unprepares it, which a removed driver never does."""
        try:
            pods = self._claims.read()
            cgroups = self._cgroups.pods() if pods else {}
        except NearfitError:
            return False
        return any(pod in cgroups and not cgroups[pod].is_empty() for pod in pods or ())
