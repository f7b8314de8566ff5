"""The kubelet's record of who holds which device IDs.

That file is not a public API, and only this module knows its shape.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from google.protobuf.message import DecodeError

from nearfit._proto.deviceplugin import api_pb2 as api
from nearfit.core import names
from nearfit.core.errors import NearfitError
from nearfit.core.units import PodUid
from nearfit.host.files import ParsedFile


class _Entry(msgspec.Struct):
    pod: PodUid = msgspec.field(name="PodUID")
    container: str = msgspec.field(name="ContainerName")
    resource: str = msgspec.field(name="ResourceName")
    ids_by_numa: dict[str, list[str]] | None = msgspec.field(name="DeviceIDs")
    reply: bytes | None = msgspec.field(name="AllocResp")


class _Data(msgspec.Struct):
    entries: list[_Entry] | None = msgspec.field(name="PodDeviceEntries")
    registered: dict[str, list[str] | None] | None = msgspec.field(name="RegisteredDevices", default=None)


class _File(msgspec.Struct):
    data: _Data = msgspec.field(name="Data")


@dataclass(slots=True)
class Claim:
    """What one container holds, by resource."""

    ids: dict[str, frozenset[str]] = field(default_factory=dict)
    replies: dict[str, bytes] = field(default_factory=dict)

    @property
    def is_counted(self) -> bool:
        return any(resource in self.ids for resource in names.COUNTED_RESOURCES)

    def cdi_names(self) -> list[str]:
        """Those that our `Allocate` returned for it."""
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


Claims = Mapping[str, Claim]
"""A pod's, by container."""


@dataclass(frozen=True, eq=False)
class Assignments:
    pods: Mapping[PodUid, Claims]
    """Pods that have ended linger here until the kubelet's next allocation."""
    registered: Mapping[str, list[str]]
    """Each resource's healthy IDs."""

    def holders(self, resource: str, ids: frozenset[str]) -> list[tuple[PodUid, str]]:
        return [
            (pod, container)
            for pod, claims in self.pods.items()
            for container, claim in claims.items()
            if claim.ids.get(resource) == ids
        ]


def assignments_file(kubelet_dir: Path) -> ParsedFile[Assignments]:
    path = kubelet_dir / "device-plugins/kubelet_internal_checkpoint"

    def parse(content: bytes) -> Assignments:
        try:
            data = msgspec.json.decode(content, type=_File).data
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise NearfitError(
                f"{path} is not in the shape that Kubernetes 1.34 writes ({error}). "
                "Run a nearfit release that supports this kubelet."
            ) from None
        pods: dict[PodUid, dict[str, Claim]] = {}
        for entry in data.entries or ():
            claim = pods.setdefault(entry.pod, {}).setdefault(entry.container, Claim())
            claim.ids[entry.resource] = frozenset().union(*(entry.ids_by_numa or {}).values())
            claim.replies[entry.resource] = entry.reply or b""
        return Assignments(pods, {name: ids or [] for name, ids in (data.registered or {}).items()})

    return ParsedFile(path, parse)
