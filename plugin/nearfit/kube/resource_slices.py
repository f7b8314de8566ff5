"""The GPUs that a DRA driver advertises for one node, from its ResourceSlices."""

from operator import itemgetter

import msgspec

from nearfit.kube.client import ApiServer
from nearfit.kube.informer import Informer
from nearfit.runtime.tasks import TaskRunner

_PATH = "/apis/resource.k8s.io/v1/resourceslices"


class _Attribute(msgspec.Struct):
    string: str = ""


class _Device(msgspec.Struct):
    attributes: dict[str, _Attribute] = {}


class _Spec(msgspec.Struct):
    devices: list[_Device] | None = None


class _Metadata(msgspec.Struct):
    name: str


class _Slice(msgspec.Struct):
    metadata: _Metadata
    spec: _Spec


def _parse(raw: msgspec.Raw) -> tuple[str, list[str]]:
    """The slice's name and each device's GPU, which for a MIG instance is its parent. Empty if not said."""
    found = msgspec.json.decode(raw, type=_Slice)
    values = ([value.string for value in device.attributes.values()] for device in found.spec.devices or ())
    return found.metadata.name, [next((v for v in some if v.startswith("GPU-")), "") for some in values]


class ResourceSlices:
    def __init__(self, server: ApiServer, node_name: str, driver: str) -> None:
        selector = f"spec.nodeName={node_name},spec.driver={driver}"
        self._informer = Informer(server, _PATH, _parse, itemgetter(0), field_selector=selector)

    def start(self, tasks: TaskRunner) -> None:
        self._informer.start(tasks)

    def uuids(self) -> set[str] | None:
        """None if some device does not name its GPU."""
        found = {uuid for _, uuids in list(self._informer.items.values()) for uuid in uuids}
        return None if "" in found else found
