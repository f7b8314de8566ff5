"""What the kubelet's CPU and Memory Managers have set aside for a pod.

It comes from their state files. PodResources says the same, but leaves out UIDs and init containers,
and a call to it during an admission can make the kubelet give one device ID to two pods.
"""

from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from nearfit.host.files import ParsedFile
from nearfit.kubelet.device_checkpoint import unknown_shape
from nearfit.model.errors import NearfitError
from nearfit.model.units import NumaId, PodUid, parse_id_list

_Entry = TypeVar("_Entry")


class _Block(msgspec.Struct, rename="camel"):
    numa_affinity: list[NumaId] | None


class _PodEntry(msgspec.Struct, Generic[_Entry], rename="camel"):
    memory_blocks: _Entry | None = None
    cpu_set: _Entry | None = None


class _State(msgspec.Struct, Generic[_Entry], rename="camel"):
    policy_name: str
    entries: dict[PodUid, dict[str, _Entry]] | None = None
    pod_entries: dict[PodUid, _PodEntry[_Entry]] | None = None
    """For pods with pod-level resources."""

    def of(self, pod: PodUid) -> list[_Entry]:
        whole = (self.pod_entries or {}).get(pod, _PodEntry())
        containers = (self.entries or {}).get(pod, {}).values()
        return [entry for entry in (*containers, whole.memory_blocks, whole.cpu_set) if entry]


class _Envelope(msgspec.Struct):
    data: str = ""
    """From Kubernetes 1.37 the state is in this string, and the copy beside it has no pod-level entries."""


def _state_file(path: Path, shape: type[_State[_Entry]]) -> ParsedFile[_State[_Entry]]:
    def parse(content: bytes) -> _State[_Entry]:
        try:
            return msgspec.json.decode(
                msgspec.json.decode(content, type=_Envelope).data or content, type=shape
            )
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise unknown_shape(path, error) from None

    return ParsedFile(path, parse)


class KubeletManagerState:
    def __init__(self, kubelet_dir: Path) -> None:
        self._memory = _state_file(kubelet_dir / "memory_manager_state", _State[list[_Block]])
        self._cpus = _state_file(kubelet_dir / "cpu_manager_state", _State[str])

    def pins_memory(self) -> bool:
        return (self._memory.read() or _State("None")).policy_name != "None"

    def pinned_nodes(self, pod: PodUid) -> frozenset[NumaId]:
        containers = (self._memory.read() or _State("None")).of(pod)
        return frozenset(
            node for blocks in containers for block in blocks for node in block.numa_affinity or ()
        )

    def exclusive_cpus(self, pod: PodUid) -> frozenset[int]:
        """Exclusive CPUs are only a preference, so a file that cannot be read stops no pod."""
        try:
            return parse_id_list(",".join((self._cpus.read() or _State("none")).of(pod)))
        except NearfitError:
            return frozenset()
