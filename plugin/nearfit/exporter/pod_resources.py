"""Other plugins' assignments, from the kubelet's PodResources API."""

import logging
import re
import threading
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from nearfit._proto.podresources import api_pb2 as api
from nearfit._proto.podresources import api_pb2_grpc as rpc
from nearfit.exporter.allocations import ContainerRef, GpuAllocation, GpuAllocations, whole
from nearfit.host.files import grpc_address
from nearfit.model.machine import Gpu, Machine
from nearfit.model.pod_names import Names, PodName
from nearfit.model.units import MIB, GpuUuid, PodUid
from nearfit.runtime.tasks import TaskRunner

log = logging.getLogger(__name__)

# All of the kubelet's clients share 100 calls a second, and a call can race with an admission.
_SHORTEST_PAUSE = 2.0
_USUAL_PAUSE = 10.0
_TRUSTED_FOR = 60.0
_TIMEOUT = 10
_OPTIONS = [
    ("grpc.max_receive_message_length", 64 * MIB),
    ("grpc.default_authority", "localhost"),
    ("grpc.use_local_subchannel_pool", 1),
]
_GPU_RESOURCE = re.compile(r"gpu|(^|/)mig", re.IGNORECASE)
# NVIDIA's plugin uses UUIDs, with ::N for a replica. GKE's uses device names, with /vgpuN.
_DEVICE_ID = re.compile(r"(GPU-[0-9A-Za-z-]+|nvidia[0-9]+)(::[0-9]+|/vgpu[0-9]+)?")


@dataclass(frozen=True, slots=True)
class _Listing:
    held: Mapping[tuple[PodName, str], Set[str]]
    replicas: Mapping[str, int]
    taken: float


def _device(id_: str) -> tuple[str, bool]:
    """The GPU that an ID may name, and whether it is one of several replicas."""
    match = _DEVICE_ID.fullmatch(id_)
    return (match[1], bool(match[2])) if match else ("", False)


def _gpu_ids(devices: Iterable[api.ContainerDevices]) -> set[str]:
    return {
        id_
        for entry in devices
        for id_ in entry.device_ids
        if id_.startswith(("GPU-", "MIG-")) or _GPU_RESOURCE.search(entry.resource_name)
    }


class PodResources:
    def __init__(self, kubelet_dir: Path) -> None:
        self._socket = kubelet_dir / "pod-resources/kubelet.sock"
        self._listing: _Listing | None = None
        self._names: Names | None = None
        self._changed = threading.Event()
        self.error = "not asked yet"
        self.asked = threading.Event()

    def start(self, tasks: TaskRunner) -> None:
        tasks.on_stop(self._changed.set)
        tasks.start("pod resources", lambda: self._run(tasks))

    def _run(self, tasks: TaskRunner) -> None:
        while tasks.is_running:
            self._changed.clear()
            try:
                self._listing, self.error = self._ask(), ""
            except grpc.RpcError as error:
                cause = f"{self._socket} gave no assignments ({error.code().name}). Check --kubelet-dir."
                if cause != self.error:
                    log.warning("%s", cause)
                self.error = cause
            self.asked.set()
            if tasks.sleep(_SHORTEST_PAUSE) and not self.error:
                self._changed.wait(_USUAL_PAUSE - _SHORTEST_PAUSE)

    def _ask(self) -> _Listing:
        with grpc.insecure_channel(grpc_address(self._socket), options=_OPTIONS) as channel:
            stub: Any = rpc.PodResourcesListerStub(channel)
            held = {}
            for pod in stub.List(api.ListPodResourcesRequest(), timeout=_TIMEOUT).pod_resources:
                for container in pod.containers:
                    claims = (c for dynamic in container.dynamic_resources for c in dynamic.claim_resources)
                    ids = _gpu_ids(container.devices) | {"claim" for c in claims if "gpu" in c.driver_name}
                    if ids:
                        held[PodName(pod.namespace, pod.name), container.name] = ids
            every = set().union(*held.values())
            if any(_device(id_)[1] for id_ in every):
                reply = stub.GetAllocatableResources(api.AllocatableResourcesRequest(), timeout=_TIMEOUT)
                every |= _gpu_ids(reply.devices)
        return _Listing(held, Counter(_device(id_)[0] for id_ in every), time.monotonic())

    @property
    def version(self) -> object:
        """It changes whenever `bookings` would for the same machine and names."""
        listing = self._listing
        return listing if listing and time.monotonic() - listing.taken < _TRUSTED_FOR else None

    def allocations(self, machine: Machine, names: Names, live: Set[PodUid] | None) -> GpuAllocations:
        """`live` has the pods that have a cgroup, and is None if the cgroups cannot be read."""
        # A container has come or gone, so the assignments may have too.
        if names is not self._names:
            self._names = names
            self._changed.set()
        listing = self.version
        if not isinstance(listing, _Listing):
            return GpuAllocations(unknown_gpus=machine.gpu.keys())
        # The API gives no UIDs. The logs of an earlier pod of the same name may still be there.
        uids = {
            name: uid for uid, name in sorted(names.pods.items(), key=lambda item: item[0] in (live or ()))
        }
        gpus: dict[str, Gpu] = {key: gpu for gpu in machine.gpus for key in (gpu.uuid, f"nvidia{gpu.minor}")}
        on_gpu: dict[GpuUuid, dict[ContainerRef, GpuAllocation]] = {}
        unmapped = set()
        for (pod, container), ids in listing.held.items():
            if uids and pod not in uids:
                continue
            # Before 1.34 the kubelet still lists a finished pod, with devices that may be another's by now.
            if uids and live is not None and uids[pod] not in live:
                continue
            ref = ContainerRef(*pod, uids.get(pod, ""), container)
            for (device, replica), count in Counter(map(_device, ids)).items():
                if gpu := gpus.get(device):
                    share = count / listing.replicas[device]
                    on_gpu.setdefault(gpu.uuid, {})[ref] = (
                        GpuAllocation(None, share, share) if replica else whole(gpu)
                    )
                else:
                    unmapped.add(ref)
        return GpuAllocations(on_gpu, frozenset() if uids else machine.gpu.keys(), unmapped)
