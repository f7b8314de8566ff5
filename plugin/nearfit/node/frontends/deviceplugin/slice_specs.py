"""The CDI specs of slices: how an allocation reaches its containers, and a record to rebuild it from."""

import contextlib
import re
import secrets
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from nearfit.host import cdi
from nearfit.host.files import Listing, parse_new_names
from nearfit.kubelet.device_checkpoint import PodDevices
from nearfit.model.allocation import Allocation, DeviceShare
from nearfit.model.errors import NearfitError, quote
from nearfit.model.machine import Gpu, Machine
from nearfit.model.request import asks_for_slice
from nearfit.model.units import GpuUuid, NumaId, PodUid, join_ids
from nearfit.node.delivery import Delivery, Route, Undeliverable
from nearfit.node.frontends.deviceplugin.requests import guess_concurrency_groups

_KIND = "nearfit.io/grant"
_POD_FILE = re.compile(rf"{cdi.OUR_PREFIX}pod-([0-9a-f-]+)\.json")

_GPU_MEMORY = "NEARFIT_GPU_MEMORY_BYTES"
GPU_PERCENT = "NEARFIT_GPU_PERCENT"
_NUMA_NODES = "NEARFIT_NUMA_NODES"
_NUMA_MEMORY = "NEARFIT_NUMA_MEMORY_BYTES"


def new_cdi_name() -> str:
    return f"{_KIND}=g{secrets.token_hex(12)}"


def _pod_of_file(name: str) -> PodUid | None:
    match = _POD_FILE.fullmatch(name)
    return PodUid(match[1]) if match else None


class SliceSpecs:
    def __init__(
        self, cdi_dir: Path, delivery: Delivery, limits: Callable[[Allocation, DeviceShare], list[cdi.Edits]]
    ) -> None:
        self._dir = cdi_dir
        self._delivery = delivery
        self._files = Listing(self._dir)
        self._limits = limits
        self._by_name: dict[str, PodUid | None] = {}
        self._pods: frozenset[PodUid] = frozenset()

    def _path(self, pod: PodUid) -> Path:
        return self._dir / f"{cdi.OUR_PREFIX}pod-{pod}.json"

    def pods(self) -> frozenset[PodUid]:
        known = self._by_name
        if (listing := self._files.names()) != list(known):
            self._by_name = parse_new_names(listing, known, _pod_of_file)
            self._pods = frozenset(filter(None, self._by_name.values()))
        return self._pods

    def last_listed(self) -> frozenset[PodUid]:
        return self._pods

    def remove(self, pod: PodUid) -> None:
        self._path(pod).unlink(missing_ok=True)

    def write(self, allocation: Allocation, devices: PodDevices, machine: Machine) -> None:
        """A container has a CDI name for each resource. The first carries its edits, and all must resolve."""
        if not machine.lists(allocation.loads):
            if self._path(allocation.pod).exists():
                return
            raise NearfitError("waiting for NVML to report the pod's GPUs. Check that the driver is loaded.")
        shares = {share.container: share for share in allocation.devices}
        entries, versions = [], []
        for container, held in sorted(devices.items()):
            if not held.is_counted:
                continue
            names = [name.removeprefix(f"{_KIND}=") for name in held.cdi_names() if name.startswith(_KIND)]
            if not names:
                raise NearfitError(
                    f"the kubelet's checkpoint has no CDI name for container {quote(container)}. "
                    "Delete the pod, and check that the kubelet is 1.31 or newer."
                )
            # An allocation that was rebuilt while the kubelet's checkpoint was unreadable has only CDI names.
            share = shares.get(container) or shares.get(names[0])
            if share is None and asks_for_slice(held.ids):
                raise NearfitError(
                    f"the pod was placed without container {quote(container)}. Delete the pod."
                )
            gpus = [machine.gpu[uuid] for uuid in (share.gpus if share else ())]
            numa, edits, env = _numa_environment(allocation, gpus, machine), [], {}
            if share:
                source, void = self._route(allocation.pod, gpus, machine)
                if source:
                    versions.append(source.version)
                    edits += [source.common, *(source.gpus[uuid] for uuid in share.gpus)]
                edits += self._limits(allocation, share)
                env = _gpu_environment(share, void=void)
            entries.append(cdi.Device(names[0], cdi.merge(edits, env | numa)))
            entries += [cdi.Device(name, cdi.merge([], numa)) for name in names[1:]]
        cdi.write_spec(self._path(allocation.pod), cdi.Spec(cdi.newest(versions), _KIND, entries))

    def _route(self, pod: PodUid, gpus: Sequence[Gpu], machine: Machine) -> Route:
        try:
            return self._delivery.route_for_slice(pod, gpus, machine)
        except Undeliverable as error:
            raise NearfitError(f"waiting for the toolkit. {error}") from None

    def read(self, pod: PodUid, devices: PodDevices) -> Allocation | None:
        """The allocation that a spec was written for. None if the spec is damaged."""
        containers: dict[str, str] = {}
        for container, held in devices.items():
            with contextlib.suppress(NearfitError):
                containers |= dict.fromkeys(held.cdi_names(), container)
        slices, pin = [], {}
        try:
            for device in cdi.read_spec(self._path(pod)).devices:
                env = cdi.environment(device.container_edits)
                if _NUMA_MEMORY in env:
                    pairs = zip(env[_NUMA_NODES].split(","), env[_NUMA_MEMORY].split(","), strict=True)
                    pin = {NumaId(int(node)): _amount(size) for node, size in pairs}
                if _GPU_MEMORY in env:
                    # Specs from before NEARFIT_GPU_UUIDS have only NVIDIA's variable.
                    uuids = env.get(cdi.GPU_UUIDS) or env[cdi.VISIBLE_DEVICES]
                    gpus = tuple(map(GpuUuid, uuids.split(",")))
                    name = containers.get(f"{_KIND}={device.name}", device.name)
                    slices.append(
                        DeviceShare(name, gpus, _amount(env[_GPU_MEMORY]), _amount(env[GPU_PERCENT]))
                    )
        except (NearfitError, KeyError, ValueError, TypeError):
            return None
        return (
            Allocation(pod, tuple(slices), pin, guess_concurrency_groups(devices)) if slices or pin else None
        )


def _amount(text: str) -> int:
    if not 0 <= (amount := int(text)) < 1 << 62:
        raise ValueError(text)
    return amount


def _gpu_environment(held: DeviceShare, *, void: bool) -> dict[str, str]:
    return {
        cdi.VISIBLE_DEVICES: "void" if void else ",".join(held.gpus),
        cdi.GPU_UUIDS: ",".join(held.gpus),
        _GPU_MEMORY: str(held.memory),
        GPU_PERCENT: str(held.percent),
    }


def _numa_environment(allocation: Allocation, gpus: Collection[Gpu], machine: Machine) -> dict[str, str]:
    if not allocation.numa:
        local_nodes = {machine.local_node.get(gpu.uuid) for gpu in gpus}
        return {_NUMA_NODES: join_ids(local_node for local_node in local_nodes if local_node is not None)}
    sizes = ",".join(str(size) for _, size in sorted(allocation.numa.items()))
    return {_NUMA_NODES: join_ids(allocation.numa), _NUMA_MEMORY: sizes}
