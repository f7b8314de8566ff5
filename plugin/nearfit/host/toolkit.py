"""Builds the CDI edits that give a container one GPU, from NVIDIA's spec or GKE's driver directory.

A spec says where the driver's files are. It is not trusted to say which device node is whose, since
minor numbers can change after it was written. That always comes from NVML.
"""

import os
import re
import stat
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from nearfit.host import cdi
from nearfit.host.cdi import Edits
from nearfit.host.root import HostRoot
from nearfit.host.sysfs import pci_directory
from nearfit.model.errors import NearfitError, quote
from nearfit.model.machine import Gpu
from nearfit.model.units import GpuUuid, join_ids

TOOLKIT_KIND = "nvidia.com/gpu"
MANAGEMENT_KIND = "management.nvidia.com/gpu"
REGENERATE = (
    "Restart the nvidia-cdi-refresh service or the GPU Operator's toolkit pod, "
    "or run 'nvidia-ctk cdi generate --output=/var/run/cdi/nvidia.yaml'."
)

_REQUIRED_NODES = ("/dev/nvidiactl", "/dev/nvidia-uvm")
_OPTIONAL_NODES = ("/dev/nvidia-uvm-tools", "/dev/nvidia-modeset")
_NEEDED_LIBRARIES = ("libnvidia-ml.", "libnvidia-nvvm.", "libnvidia-ptxjitcompiler.")
_LIBCUDA = re.compile(r"(.*)/libcuda(\.so\.[0-9]{3}[0-9.]+)")
_GPU_NODE = re.compile(r"/dev/nvidia[0-9]+$")
_NODE_OF_ONE_GPU = re.compile(r"/dev/(nvidia[0-9]+|nvidia-caps/.+|dri/.+)$")


class Unusable(NearfitError):
    """A container would not start with these edits, or would start without the driver."""


@dataclass(frozen=True, slots=True)
class Source:
    origin: str
    version: str
    common: Edits
    gpus: Mapping[GpuUuid, Edits]
    """The edits for each GPU that this source can deliver."""
    outdated: tuple[str, ...] = ()
    """The ways in which the source disagrees with this node. The edits correct them."""
    gaps: tuple[str, ...] = ()
    """What containers will lack if they use this source."""
    omitted: tuple[str, ...] = ()
    """Libraries of the driver that a YAML spec does not mount, and that CUDA can start without."""

    def covers(self, gpus: Iterable[Gpu]) -> bool:
        return all(gpu.uuid in self.gpus for gpu in gpus)


def from_spec(path: Path, spec: cdi.Spec, gpus: Sequence[Gpu], host: HostRoot, sys_root: Path) -> Source:
    return _Reader(path, spec, host, sys_root).read(gpus)


def from_driver_dir(directory: Path, gpus: Sequence[Gpu], host: HostRoot) -> Source | None:
    """Returns the devices and mounts that GKE's own plugin gives, or None if the directory has no driver."""
    if not host.stat(f"{directory}/lib64/libcuda.so.1"):
        return None
    if missing := [path for path in _REQUIRED_NODES if not host.stat(path)]:
        raise Unusable(
            f"The driver is in {directory}, but the host has no {missing[0]}. Check its installer."
        )
    places = {"/usr/local/nvidia": directory, "/etc/vulkan/icd.d": directory / "vulkan/icd.d"}
    common = {
        "deviceNodes": [{"path": path} for path in (*_REQUIRED_NODES, *_OPTIONAL_NODES) if host.stat(path)],
        "mounts": [
            {"hostPath": str(outside), "containerPath": inside, "options": ["ro", "nosuid", "nodev", "rbind"]}
            for inside, outside in places.items()
            if host.stat(str(outside))
        ],
    }
    own = {
        gpu.uuid: {"deviceNodes": [{"path": _node_path(gpu)}]} for gpu in gpus if host.stat(_node_path(gpu))
    }
    return Source(str(directory), cdi.OLDEST_VERSION, common, own)


class _Reader:
    def __init__(self, path: Path, spec: cdi.Spec, host: HostRoot, sys_root: Path) -> None:
        self._path, self._spec, self._host, self._sys_root = path, spec, host, sys_root
        self._sees_host = host.is_visible
        self._entries = {device.name: device.container_edits for device in spec.devices}
        parts = (*self._entries.values(), spec.container_edits or {})
        self._nodes = {node["path"]: node for part in parts for node in _nodes(part) if not _is_alias(node)}
        # With the driver in a container, its device nodes can be below another root.
        known = (n for path, n in self._nodes.items() if path in _REQUIRED_NODES or _GPU_NODE.search(path))
        roots = (_on_host(n).removesuffix(n["path"]) for n in known if _on_host(n).endswith(n["path"]))
        self._dev_root = next(roots, "")
        self._outdated: list[str] = []
        self._gaps: list[str] = []
        self._omitted: list[str] = []

    def read(self, gpus: Sequence[Gpu]) -> Source:
        common = self._common()
        matched = {gpu: self._entry_of(gpu) for gpu in gpus}
        wrong = [gpu for gpu, entry in matched.items() if entry is not None and not self._is_own(entry, gpu)]
        absent = [gpu for gpu, entry in matched.items() if entry is None]
        if wrong:
            self._outdated.append(f"its device nodes for GPU {_indexes(wrong)} are not that GPU's")
        if absent and self._spec.kind != MANAGEMENT_KIND:
            self._outdated.append(f"it has no entry for GPU {_indexes(absent)}")
        own = {gpu.uuid: self._edits_of(gpu, None if gpu in wrong else matched[gpu]) for gpu in gpus}
        return Source(
            str(self._path),
            cdi.newest([self._spec.cdi_version]),
            common,
            {uuid: edits for uuid, edits in own.items() if edits is not None},
            tuple(dict.fromkeys(self._outdated)),
            tuple(self._gaps),
            tuple(self._omitted),
        )

    def _common(self) -> Edits:
        edits = self._spec.container_edits or {}
        if shared := [node for node in _nodes(edits) if _is_of_one_gpu(node)]:
            self._outdated.append(f"it gives {quote(shared[0]['path'])} to every container")
        nodes = {node["path"]: node for node in _nodes(edits) if node not in shared}
        for path in (*_REQUIRED_NODES, *_OPTIONAL_NODES):
            if node := self._node(path):
                nodes[path] = node
        kept = [node for path, node in nodes.items() if path in _REQUIRED_NODES or not self._lacks(node)]
        self._check_driver(edits)
        common = self._finish(edits, kept)
        if self._sees_host and "/dev/nvidiactl" in nodes and "/dev/nvidia-uvm" not in nodes:
            self._gaps.append("the host has no /dev/nvidia-uvm, which 'nvidia-modprobe -u -c=0' makes")
        return common

    def _check_driver(self, edits: Edits) -> None:
        """Detects a truncated spec. Truncated YAML still parses, and the toolkit writes the mounts last."""
        mounts = edits.get("mounts") or []
        paths = [mount["hostPath"] for mount in mounts]
        directories = (stat.S_ISDIR(found.st_mode) for found in filter(None, map(self._host.stat, paths)))
        if not any("libcuda" in path for path in paths) and not any(directories):
            gap = "it mounts no CUDA driver"
        elif not mounts[-1].get("type") and not {"bind", "rbind"}.intersection(
            mounts[-1].get("options") or ()
        ):
            gap = "its last mount is incomplete"
        else:
            self._omitted = [] if self._path.suffix == ".json" else self._unmounted_libraries(paths)
            if not (needed := [name for name in self._omitted if name.startswith(_NEEDED_LIBRARIES)]):
                return
            gap = f"it does not mount {quote(needed[0])}"
        if self._path.suffix != ".json" and self._sees_host:
            raise Unusable(f"{self._path} was probably cut short: {gap}. {REGENERATE}")
        self._gaps.append(gap)

    def _unmounted_libraries(self, paths: Sequence[str]) -> list[str]:
        """Returns the driver's libraries that the spec leaves out.

        The toolkit mounts every library that is in libcuda's directory and has the driver's version.
        """
        libcuda = next(filter(None, map(_LIBCUDA.fullmatch, paths)), None)
        if libcuda is None:
            return []
        beside = {name for name in self._host.names(libcuda[1]) if name.endswith(libcuda[2])}
        return sorted(beside - set(map(os.path.basename, paths)))

    def _entry_of(self, gpu: Gpu) -> Edits | None:
        """Finds the GPU's entry by UUID or device node. The toolkit's indexes may differ from NVML's."""
        if any(name.startswith("GPU-") for name in self._entries):
            return self._entries.get(gpu.uuid)
        others = (e for name, e in self._entries.items() if name != "all" and ":" not in name)
        return next((entry for entry in others if _gpu_nodes(entry) == {_node_path(gpu)}), None)

    def _is_own(self, entry: Edits, gpu: Gpu) -> bool:
        device = pci_directory(self._sys_root, gpu.bus_id)
        # If NVML has no minor number for it, the entry under its UUID is all that we have.
        own = min(_gpu_nodes(entry), default="") if gpu.minor is None else _node_path(gpu)
        for node in _nodes(entry):
            name = node["path"].removeprefix("/dev/dri/")
            if name == node["path"]:
                if _is_alias(node) or (_is_of_one_gpu(node) and name != own):
                    return False
            # DRM numbers its nodes apart from NVIDIA's minors, so they can move on their own.
            elif gpu.bus_id and device.exists() and not os.path.exists(f"{device}/drm/{name}"):
                return False
        return True

    def _edits_of(self, gpu: Gpu, entry: Edits | None) -> Edits | None:
        nodes = {node["path"]: node for node in _nodes(entry or {})}
        if own := nodes.get(_node_path(gpu)) or self._node(_node_path(gpu)):
            if self._lacks(own):
                return None
            nodes[own["path"]] = own
        elif entry is None:
            return None
        return self._finish(entry or {}, [node for node in nodes.values() if not self._lacks(node)])

    def _node(self, path: str) -> Edits | None:
        """Returns the device node from anywhere in the spec, or else from the host."""
        if path in self._nodes:
            return self._nodes[path]
        if not self._host.stat(self._dev_root + path):
            return None
        return {"path": path} | ({"hostPath": self._dev_root + path} if self._dev_root else {})

    def _lacks(self, node: Edits) -> bool:
        return self._sees_host and not self._host.stat(_on_host(node))

    def _finish(self, edits: Edits, nodes: list[Edits]) -> Edits:
        """Checks that the files exist, and drops the device numbers so that the runtime looks them up."""
        files = [mount["hostPath"] for mount in edits.get("mounts") or ()]
        files += [hook["path"] for hook in edits.get("hooks") or ()]
        for path in [*files, *map(_on_host, nodes)] if self._sees_host else ():
            if path.startswith("/") and not self._host.stat(path):
                raise Unusable(
                    f"{self._path} names {quote(path)}, which is not on the host, as after a change of "
                    f"driver. {REGENERATE}"
                )
        for node in nodes:
            found = self._host.stat(_on_host(node)) if node.get("major") else None
            if found and found.st_rdev and _numbers(found) != (node["major"], node.get("minor", 0)):
                self._outdated.append(f"the device number of {quote(node['path'])} has changed")
        plain = [{key: value for key, value in n.items() if key not in ("major", "minor")} for n in nodes]
        env = [line for line in edits.get("env") or () if not line.startswith(f"{cdi.VISIBLE_DEVICES}=")]
        return {key: value for key, value in (edits | {"deviceNodes": plain, "env": env}).items() if value}


def _nodes(edits: Edits) -> list[Edits]:
    return edits.get("deviceNodes") or []


def _on_host(node: Edits) -> str:
    return str(node.get("hostPath") or node["path"])


def _node_path(gpu: Gpu) -> str:
    return f"/dev/nvidia{gpu.minor}"


def _gpu_nodes(edits: Edits) -> set[str]:
    return {node["path"] for node in _nodes(edits) if _GPU_NODE.search(node["path"])}


def _is_of_one_gpu(node: Edits) -> bool:
    return any(_NODE_OF_ONE_GPU.search(path) for path in (node["path"], _on_host(node)))


def _is_alias(node: Edits) -> bool:
    """Whether this is a GPU's device node that has another name in the container than on the host."""
    return bool(_NODE_OF_ONE_GPU.search(_on_host(node))) and not _on_host(node).endswith(node["path"])


def _numbers(status: os.stat_result) -> tuple[int, int]:
    return os.major(status.st_rdev), os.minor(status.st_rdev)


def _indexes(gpus: Iterable[Gpu]) -> str:
    return join_ids(gpu.index for gpu in gpus)
