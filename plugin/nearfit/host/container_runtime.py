"""Asks the container runtime, over CRI, how it is configured and which handler runs a pod."""

import contextlib
import os
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
import msgspec

from nearfit._proto.cri import api_pb2 as api
from nearfit._proto.cri import api_pb2_grpc as rpc
from nearfit.config.host import RuntimeSettings
from nearfit.host.files import grpc_address, read_bounded
from nearfit.host.root import HostRoot
from nearfit.model.errors import NearfitError
from nearfit.model.units import PodUid

# Kubernetes distributions come first. They bring their own runtime, and the host's may be running too.
_USUAL_SOCKETS = (
    "run/k3s/containerd/containerd.sock",
    "run/k0s/containerd.sock",
    "var/snap/microk8s/common/run/containerd.sock",
    "run/crio/crio.sock",
    "run/cri-dockerd.sock",
    "run/containerd/containerd.sock",
)
OLDEST_WITH_CDI = {"containerd": (1, 7, 2), "cri-o": (1, 28)}

_USUAL_CDI_DIRS = ("/etc/cdi", "/var/run/cdi")
_TIMEOUT = 2
_ASK_AGAIN_SECONDS = 60
_RETRY_SECONDS = 10
_NVIDIA_CONFIG = "nvidia-container-runtime/config.toml"
_OCI_HOOK_DIRECTORIES = ("/usr/share/containers/oci/hooks.d", "/run/containers/oci/hooks.d")


class _Handler(msgspec.Struct):
    options: dict[str, object] | None = None


class _Handlers(msgspec.Struct, rename="camel"):
    default_runtime_name: str = ""
    runtimes: dict[str, _Handler] | None = None


class _Config(msgspec.Struct, rename="camel"):
    containerd: _Handlers = msgspec.field(default_factory=_Handlers)
    enable_cdi: bool | None = msgspec.field(name="enableCDI", default=None)
    cdi_spec_dirs: list[str] | None = None


@dataclass(frozen=True, slots=True)
class Runtime:
    """The container runtime's configuration. A field is None if the runtime did not report it."""

    socket: Path
    name: str
    version: tuple[int, ...]
    cdi: bool | None
    cdi_dirs: list[str] | None
    systemd: bool | None
    default_handler: str | None
    nvidia_handlers: Mapping[str, bool]
    """Whether each NVIDIA handler obeys NVIDIA_VISIBLE_DEVICES in an unprivileged container."""
    has_nvidia_hook: bool
    """Whether NVIDIA's OCI hook is installed. CRI-O runs it under every handler."""

    def __str__(self) -> str:
        return f"{self.name} {'.'.join(map(str, self.version))}"

    @property
    def ignores_cdi(self) -> bool:
        return self.cdi is False or self.version < OLDEST_WITH_CDI.get(self.name, ())

    def reads_specs_in(self, directory: Path) -> bool:
        return self.cdi_dirs is None or _same_place(str(directory)) in map(_same_place, self.cdi_dirs)

    def prefers(self, directory: Path, other: Path) -> bool:
        """Whether a CDI device that both directories define gets its definition from `directory`."""
        rank = {_same_place(path): place for place, path in enumerate(self.cdi_dirs or _USUAL_CDI_DIRS)}
        return rank.get(_same_place(str(directory)), -1) > rank.get(_same_place(str(other)), -1)


def _same_place(path: str) -> str:
    return os.path.normpath(path).replace("/var/run/", "/run/", 1)


class RuntimeClient:
    """Caches the runtime's last answer, so that its restart does not change what containers get."""

    def __init__(self, settings: RuntimeSettings, clock: Callable[[], float]) -> None:
        given, self._clock = settings.runtime_socket, clock
        self._host = HostRoot(settings.host_root)
        self._sockets = [given.absolute()] if given else [settings.host_root / p for p in _USUAL_SOCKETS]
        self._answer: Runtime | str = "no runtime's socket was found"
        self._asked: dict[Path, tuple[int, int]] = {}
        self._due = 0.0

    def runtime(self) -> Runtime | str:
        """Returns the first runtime that answers, or the reason why none did.

        A runtime creates a new socket whenever it restarts, so a new socket ends the cached answer.
        """
        stamps = {}
        for path in self._sockets:
            with contextlib.suppress(OSError):
                stamps[path] = (status := os.stat(path)).st_ino, status.st_ctime_ns
        if stamps == self._asked and self._clock() < self._due:
            return self._answer
        self._asked, self._due = stamps, self._clock() + _RETRY_SECONDS
        known = self._answer if isinstance(self._answer, Runtime) else None
        for path in [known.socket] if known else stamps:
            try:
                with _connect(path) as stub:
                    self._answer = _ask(stub, path, self._host)
            except grpc.RpcError as error:
                self._answer = known or f"{path} answered {error.code().name}"
            else:
                self._due = self._clock() + _ASK_AGAIN_SECONDS
                break
        return self._answer


def handler_of(runtime: Runtime, pod: PodUid) -> str | None:
    """Returns the pod's runtime handler, or None if it has no sandbox or the runtime does not say.

    The label that selects the sandbox can be trusted, because only the kubelet can set it.
    """
    request = api.ListPodSandboxRequest(
        filter=api.PodSandboxFilter(label_selector={"io.kubernetes.pod.uid": pod})
    )
    try:
        with _connect(runtime.socket) as stub:
            sandboxes = stub.ListPodSandbox(request, timeout=_TIMEOUT).items
    except grpc.RpcError:
        return None
    return (sandboxes[0].runtime_handler or runtime.default_handler) if sandboxes else None


@contextlib.contextmanager
def _connect(socket: Path) -> Iterator[Any]:
    with grpc.insecure_channel(grpc_address(socket), [("grpc.default_authority", "localhost")]) as channel:
        yield rpc.RuntimeServiceStub(channel)


def _ask(stub: Any, socket: Path, host: HostRoot) -> Runtime:
    version = stub.Version(api.VersionRequest(), timeout=_TIMEOUT)
    status = stub.Status(api.StatusRequest(verbose=True), timeout=_TIMEOUT)
    try:
        config = msgspec.json.decode(status.info.get("config", "{}"), type=_Config)
    except msgspec.DecodeError:
        config = _Config()
    options = {name: handler.options or {} for name, handler in (config.containerd.runtimes or {}).items()}
    default = config.containerd.default_runtime_name
    try:
        reply = stub.RuntimeConfig(api.RuntimeConfigRequest(), timeout=_TIMEOUT)
        systemd = reply.linux.cgroup_driver == api.SYSTEMD if reply.HasField("linux") else None
    except grpc.RpcError:
        systemd = bool(options[default].get("SystemdCgroup")) if default in options else None
    binaries = {handler.name: "" for handler in status.runtime_handlers}
    binaries |= {name: str(found.get("BinaryName") or "") for name, found in options.items()}
    hooks = (name for directory in _OCI_HOOK_DIRECTORIES for name in host.names(directory))
    return Runtime(
        socket,
        version.runtime_name,
        tuple(map(int, re.findall("[0-9]{1,9}", version.runtime_version)[:3])),
        config.enable_cdi,
        config.cdi_spec_dirs,
        systemd,
        default or None,
        {
            name: _obeys_variable(binary, host)
            for name, binary in sorted(binaries.items())
            # The GPU Operator's Kata handlers have "nvidia" in their names, and need VFIO devices.
            if "nvidia" in name + binary and not name.startswith("kata")
        },
        version.runtime_name == "cri-o" and any("nvidia" in name for name in hooks),
    )


def _obeys_variable(binary: str, host: HostRoot) -> bool:
    """Whether NVIDIA's runtime obeys NVIDIA_VISIBLE_DEVICES in an unprivileged container.

    The GPU Operator keeps the configuration beside the binary, so that directory is tried first.
    """
    for directory in (f"{os.path.dirname(binary)}/.config", "/etc"):
        with contextlib.suppress(OSError, ValueError, NearfitError):
            config = tomllib.loads(read_bounded(host.path(f"{directory}/{_NVIDIA_CONFIG}")).decode())
            return config.get("accept-nvidia-visible-devices-envvar-when-unprivileged") is not False
    return True
