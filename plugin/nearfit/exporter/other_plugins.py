"""The allocations that other GPU plugins have made, as the kubelet lists them."""

from collections.abc import Iterable, Mapping, Set

from nearfit.exporter.allocations import ContainerRef, GpuAllocation, GpuAllocations, whole
from nearfit.exporter.views import AllocationCache
from nearfit.host.inventory import Inventory
from nearfit.kubelet.pod_resources import Listing, PodResourcesClient
from nearfit.model.errors import NearfitError
from nearfit.model.limits import InForce, ShareSample
from nearfit.model.machine import Gpu, Machine
from nearfit.model.pod_names import Names
from nearfit.model.state import NodeState
from nearfit.model.units import GpuUuid, PodUid


class OtherPluginsView:
    """The view of `nearfit exporter`, which has no allocations of its own."""

    has_node_state = False

    def __init__(self, inventory: Inventory, kubelet: PodResourcesClient) -> None:
        self._inventory, self._kubelet = inventory, kubelet
        self._state = NodeState(inventory.machine(NodeState()))
        self._cached = AllocationCache()
        self._names: Names | None = None
        self._error = ""

    def state(self) -> NodeState:
        try:
            self._state, self._error = NodeState(self._inventory.machine(self._state)), ""
        except NearfitError as error:
            self._error = str(error)
        return self._state

    def allocations(self, state: NodeState, names: Names, live: Set[PodUid] | None) -> GpuAllocations:
        # New names mean that a container has started or ended, so the kubelet's list may have changed too.
        if names is not self._names:
            self._names = names
            self._kubelet.poll_soon()
        listing = self._kubelet.listing
        inputs = (state.machine, names, None if live is None else set(live), listing)
        return self._cached.get(inputs, lambda: _from_listing(listing, state.machine, names, live))

    def in_force(self, sample: ShareSample) -> InForce:
        return InForce()

    def overruns(self) -> Set[tuple[GpuUuid, ContainerRef]]:
        return frozenset()

    def sources(self) -> Mapping[str, bool]:
        return {"pod_resources": not self._kubelet.error}

    def warnings(self) -> Iterable[str]:
        broken = (
            f"GPU {gpu.index} is unhealthy: {gpu.fault}." for gpu in self._state.machine.gpus if gpu.fault
        )
        return filter(None, [self._error, self._kubelet.error, *self._inventory.warnings(), *broken])


def _from_listing(
    listing: Listing | None, machine: Machine, names: Names, live: Set[PodUid] | None
) -> GpuAllocations:
    """`live` has the pods that have a cgroup, and is None if the cgroups cannot be read."""
    if listing is None:
        return GpuAllocations(unknown_gpus=machine.gpu.keys())
    # The API gives no UIDs. The logs of an earlier pod of the same name may still exist, so a live pod wins.
    uids = {name: uid for uid, name in sorted(names.pods.items(), key=lambda item: item[0] in (live or ()))}
    gpus: dict[str, Gpu] = {key: gpu for gpu in machine.gpus for key in (gpu.uuid, f"nvidia{gpu.minor}")}
    on_gpu: dict[GpuUuid, dict[ContainerRef, GpuAllocation]] = {}
    unmapped = set()
    for (pod, container), devices in listing.containers.items():
        if uids and pod not in uids:
            continue
        # Before 1.34, the kubelet still lists a finished pod, whose devices another pod may have by now.
        if uids and live is not None and uids[pod] not in live:
            continue
        ref = ContainerRef(*pod, uids.get(pod, ""), container)
        for device, count in devices.items():
            if gpu := gpus.get(device.gpu):
                share = count / listing.replicas[device.gpu]
                allocation = GpuAllocation(None, share, share) if device.is_replica else whole(gpu)
                on_gpu.setdefault(gpu.uuid, {})[ref] = allocation
            else:
                unmapped.add(ref)
    return GpuAllocations(on_gpu, frozenset() if uids else machine.gpu.keys(), unmapped)
