"""The client of the kubelet's PodResources API, which lists the GPUs that any plugin gave to containers."""

import logging
import re
import threading
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from nearfit._proto.podresources import api_pb2 as api
from nearfit._proto.podresources import api_pb2_grpc as rpc
from nearfit.host.files import grpc_address
from nearfit.model.pod_names import PodName
from nearfit.model.units import MIB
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


class Device(NamedTuple):
    gpu: str
    """A UUID or a name such as `nvidia0`. It is empty if the device ID names no GPU."""
    is_replica: bool

    @classmethod
    def parse(cls, device_id: str) -> "Device":
        match = _DEVICE_ID.fullmatch(device_id)
        return cls(match[1], bool(match[2])) if match else cls("", False)


@dataclass(frozen=True, slots=True)
class Listing:
    containers: Mapping[tuple[PodName, str], Mapping[Device, int]]
    """How many IDs of each device a container has, keyed by its pod and its name."""
    replicas: Mapping[str, int]
    """How many IDs each GPU is advertised under."""
    taken: float


def _gpu_ids(devices: Iterable[api.ContainerDevices]) -> set[str]:
    return {
        id_
        for entry in devices
        for id_ in entry.device_ids
        if id_.startswith(("GPU-", "MIG-")) or _GPU_RESOURCE.search(entry.resource_name)
    }


class PodResourcesClient:
    """Polls the kubelet on a thread of its own."""

    def __init__(self, kubelet_dir: Path) -> None:
        self._socket = kubelet_dir / "pod-resources/kubelet.sock"
        self._listing: Listing | None = None
        self._wake = threading.Event()
        self.error = "The kubelet's PodResources API has not answered yet."
        self.has_polled = threading.Event()

    @property
    def listing(self) -> Listing | None:
        """The kubelet's latest answer, unless it is too old to trust."""
        listing = self._listing
        return listing if listing and time.monotonic() - listing.taken < _TRUSTED_FOR else None

    def start(self, tasks: TaskRunner) -> None:
        tasks.on_stop(self._wake.set)
        tasks.start("pod resources", lambda: self._run(tasks))

    def poll_soon(self) -> None:
        self._wake.set()

    def _run(self, tasks: TaskRunner) -> None:
        while tasks.is_running:
            self._wake.clear()
            try:
                self._listing, self.error = self._list(), ""
            except grpc.RpcError as error:
                cause = f"Listing pods on {self._socket} failed ({error.code().name}). Check --kubelet-dir."
                if cause != self.error:
                    log.warning("%s", cause)
                self.error = cause
            self.has_polled.set()
            if tasks.sleep(_SHORTEST_PAUSE) and not self.error:
                self._wake.wait(_USUAL_PAUSE - _SHORTEST_PAUSE)

    def _list(self) -> Listing:
        with grpc.insecure_channel(grpc_address(self._socket), options=_OPTIONS) as channel:
            stub: Any = rpc.PodResourcesListerStub(channel)
            assigned = {}
            for pod in stub.List(api.ListPodResourcesRequest(), timeout=_TIMEOUT).pod_resources:
                for container in pod.containers:
                    claims = (c for dynamic in container.dynamic_resources for c in dynamic.claim_resources)
                    ids = _gpu_ids(container.devices) | {"claim" for c in claims if "gpu" in c.driver_name}
                    if ids:
                        assigned[PodName(pod.namespace, pod.name), container.name] = ids
            all_ids = set().union(*assigned.values())
            if any(Device.parse(id_).is_replica for id_ in all_ids):
                reply = stub.GetAllocatableResources(api.AllocatableResourcesRequest(), timeout=_TIMEOUT)
                all_ids |= _gpu_ids(reply.devices)
        return Listing(
            {container: Counter(map(Device.parse, ids)) for container, ids in assigned.items()},
            Counter(Device.parse(id_).gpu for id_ in all_ids),
            time.monotonic(),
        )
