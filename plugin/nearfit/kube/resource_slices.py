"""The GPUs that a DRA driver advertises for one node, from its ResourceSlices."""

import msgspec

from nearfit.kube.client import ApiServer, Reflector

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
        self._slices: dict[str, list[str]] = {}
        selector = f"spec.nodeName={node_name},spec.driver={driver}"
        self._reflector = Reflector(server, _PATH, selector, _parse, self._replace_all, self._change)

    def start(self) -> None:
        self._reflector.start()

    def uuids(self) -> set[str] | None:
        """None if some device does not name its GPU."""
        found = set[str]().union(*self._slices.values())
        return None if "" in found else found

    def _replace_all(self, slices: list[tuple[str, list[str]]]) -> None:
        self._slices = dict(slices)

    def _change(self, found: tuple[str, list[str]], deleted: bool) -> None:
        name, uuids = found
        others = {key: value for key, value in self._slices.items() if key != name}
        self._slices = others if deleted else others | {name: uuids}
