"""The kubelet's record of who holds which device IDs.

That file is not a public API, and only this module knows its shape.
"""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import msgspec
from google.protobuf.message import DecodeError

from nearfit._proto.deviceplugin import api_pb2 as api
from nearfit.host.files import ParsedFile
from nearfit.model import names
from nearfit.model.errors import NearfitError
from nearfit.model.units import PodUid
from nearfit.model.versions import SUPPORTED_KUBERNETES


def unknown_shape(path: Path, error: Exception) -> NearfitError:
    """The error for any of the kubelet's state files that cannot be parsed."""
    return NearfitError(
        f"{path} is not in the shape that Kubernetes {SUPPORTED_KUBERNETES} writes ({error}). "
        "Run a nearfit release that supports this kubelet."
    )


class _Entry(msgspec.Struct, gc=False):
    pod: PodUid = msgspec.field(name="PodUID")
    container: str = msgspec.field(name="ContainerName")
    resource: str = msgspec.field(name="ResourceName")
    ids_by_numa: dict[str, tuple[str, ...]] | None = msgspec.field(name="DeviceIDs")
    reply: bytes | None = msgspec.field(name="AllocResp")

    @property
    def ids(self) -> frozenset[str]:
        return frozenset().union(*(self.ids_by_numa or {}).values())


class _Data(msgspec.Struct):
    entries: list[_Entry] | None = msgspec.field(name="PodDeviceEntries")
    registered: msgspec.Raw = msgspec.field(name="RegisteredDevices", default=msgspec.Raw(b"null"))


class _File(msgspec.Struct):
    data: _Data = msgspec.field(name="Data")


@dataclass(slots=True)
class ContainerDevices:
    """The device IDs that one container holds, and our replies to `Allocate`, by resource."""

    ids: dict[str, frozenset[str]] = field(default_factory=dict)
    replies: dict[str, bytes] = field(default_factory=dict)

    @property
    def is_counted(self) -> bool:
        return any(resource in self.ids for resource in names.COUNTED_RESOURCES)

    def cdi_names(self) -> list[str]:
        """The CDI device names that our `Allocate` returned for this container."""
        try:
            replies = [self.replies.get(resource, b"") for resource in names.COUNTED_RESOURCES]
            return [
                d.name
                for reply in replies
                for d in api.ContainerAllocateResponse.FromString(reply).cdi_devices
            ]
        except DecodeError:
            raise NearfitError(
                "the kubelet's checkpoint holds an Allocate reply that cannot be read. Delete the pod."
            ) from None


PodDevices = Mapping[str, ContainerDevices]
"""A pod's devices, by container."""


class DeviceCheckpoint:
    """Pods that have ended linger here until the kubelet's next allocation.

    The file changes with every pod, and a placement needs one pod of it, so the rest is unpacked on demand.
    """

    def __init__(self, path: Path, content: bytes) -> None:
        self._path = path
        self._data = self._decode(content, _File).data
        self._entries: dict[PodUid, list[_Entry]] = {}
        for entry in self._data.entries or ():
            self._entries.setdefault(entry.pod, []).append(entry)
        self._devices: dict[PodUid, PodDevices] = {}

    def _decode(self, content: bytes | msgspec.Raw, shape: Any) -> Any:
        try:
            return msgspec.json.decode(content, type=shape)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise unknown_shape(self._path, error) from None

    def devices(self, pod: PodUid) -> PodDevices:
        if pod not in self._entries:
            return {}
        if pod not in self._devices:
            devices: dict[str, ContainerDevices] = {}
            for entry in self._entries[pod]:
                held = devices.setdefault(entry.container, ContainerDevices())
                held.ids[entry.resource], held.replies[entry.resource] = entry.ids, entry.reply or b""
            self._devices[pod] = devices
        return self._devices[pod]

    @property
    def pods(self) -> Set[PodUid]:
        return self._entries.keys()

    @cached_property
    def registered(self) -> Mapping[str, list[str]]:
        """Each resource's healthy IDs."""
        found = self._decode(self._data.registered, dict[str, list[str] | None] | None)
        return {name: ids or [] for name, ids in (found or {}).items()}

    @cached_property
    def uncounted(self) -> list[tuple[PodUid, str, str, frozenset[str]]]:
        """Each pod, container, resource and its IDs, outside our counted resources."""
        entries = (e for e in self._data.entries or () if e.resource not in names.COUNTED_RESOURCES)
        return [(e.pod, e.container, e.resource, e.ids) for e in entries]

    def holders(self, resource: str, ids: frozenset[str]) -> list[tuple[PodUid, str]]:
        one = next(iter(ids), None)
        entries = [e for e in self._data.entries or () if e.resource == resource]
        likely = (e for e in entries for some in (e.ids_by_numa or {}).values() if one in some)
        return [(e.pod, e.container) for e in likely if e.ids == ids]


def device_checkpoint_file(plugins_dir: Path) -> ParsedFile[DeviceCheckpoint]:
    path = plugins_dir / "kubelet_internal_checkpoint"
    return ParsedFile(path, partial(DeviceCheckpoint, path))
