"""A simulated kubelet and container runtime, which use the real gRPC calls and checkpoint format."""

import base64
import contextlib
import json
import threading
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import grpc

from nearfit._proto.deviceplugin import api_pb2 as api
from nearfit._proto.deviceplugin import api_pb2_grpc as rpc
from nearfit.host import cdi
from nearfit.host.files import grpc_address, list_names, write_atomically
from nearfit.kubelet.sockets import KUBELET_SOCKET
from nearfit.model import names
from nearfit.model.errors import NearfitError
from nearfit.model.units import GIB
from nearfit.runtime.tasks import TaskRunner
from nearfit.simulation.host import SimulatedHost

Limits = Mapping[str, int]

_TIMEOUT = 30


class NotStarted(NearfitError):
    """A container did not start. The message is what `kubectl describe` would show."""


@dataclass
class Connection:
    channel: grpc.Channel
    stub: Any
    options: api.DevicePluginOptions
    devices: list[api.Device] | None = None
    """The plugin's devices, or None before its first list and after the stream ends."""


@dataclass
class Pod:
    name: str
    uid: str
    memory_limit: int
    held: dict[str, dict[str, tuple[list[str], api.ContainerAllocateResponse]]] = field(default_factory=dict)
    """The device IDs and the plugin's reply, by container and resource."""
    env: dict[str, dict[str, str]] = field(default_factory=dict)
    pids: dict[str, int] = field(default_factory=dict)


class SimulatedKubelet:
    def __init__(self, host: SimulatedHost) -> None:
        self.host = host
        self.plugins: dict[str, Connection] = {}
        self.pods: dict[str, Pod] = {}
        self._changed = threading.Condition()
        self._tasks = TaskRunner()
        self._server: grpc.Server | None = None
        self._connected: set[str] = set()

    def start(self) -> None:
        for name in list_names(self.host.plugins):
            if name.endswith(".sock"):
                (self.host.plugins / name).unlink(missing_ok=True)
        self._tasks = TaskRunner()
        self._server = grpc.server(self._tasks.pool("kubelet", 8))
        rpc.add_RegistrationServicer_to_server(self, self._server)  # type: ignore[arg-type]
        self._server.add_insecure_port(grpc_address(self.host.plugins / KUBELET_SOCKET))
        self._server.start()

    def stop(self) -> None:
        if self._server:
            self._server.stop(None).wait()
        with self._changed:
            plugins, self.plugins = self.plugins, {}
        for plugin in plugins.values():
            plugin.channel.close()
        self._tasks.stop(0)

    def Register(self, request: api.RegisterRequest, context: grpc.ServicerContext) -> api.Empty:
        if request.endpoint in self._connected:
            context.abort(grpc.StatusCode.UNKNOWN, f"device plugin already connected: {request.endpoint}")
        channel = grpc.insecure_channel(grpc_address(self.host.plugins / request.endpoint))
        stub: Any = rpc.DevicePluginStub(channel)
        plugin = Connection(channel, stub, stub.GetDevicePluginOptions(api.Empty(), timeout=_TIMEOUT))
        with self._changed:
            self.plugins[request.resource_name] = plugin
            self._connected.add(request.endpoint)
        self._tasks.start(f"watch {request.resource_name}", partial(self._watch, plugin, request.endpoint))
        return api.Empty()

    def _watch(self, plugin: Connection, endpoint: str) -> None:
        with contextlib.suppress(grpc.RpcError, ValueError):
            for listing in plugin.stub.ListAndWatch(api.Empty()):
                with self._changed:
                    plugin.devices = list(listing.devices)
                    self._changed.notify_all()
        with self._changed:
            plugin.devices = None
            self._connected.discard(endpoint)
            self._changed.notify_all()

    def wait_until(self, condition: Callable[[], object], timeout: float = _TIMEOUT) -> bool:
        with self._changed:
            return bool(self._changed.wait_for(condition, timeout))

    def is_served(self, resource: str) -> bool:
        return resource in self.plugins and self.plugins[resource].devices is not None

    def healthy(self, resource: str) -> list[str]:
        devices = self.plugins[resource].devices if resource in self.plugins else None
        return [device.ID for device in devices or () if device.health == "Healthy"]

    def admit(
        self, name: str, containers: Mapping[str, Limits], init: Mapping[str, Limits] | None = None
    ) -> Pod:
        """Allocates IDs, reusing those of init containers, and then makes the pod's cgroup."""
        limit = sum(limits.get(names.NUMA_MEMORY, 0) for limits in containers.values()) * GIB
        pod = Pod(name, str(uuid.uuid4()), limit)
        reusable: dict[str, list[str]] = {}
        for container, limits in {**(init or {}), **containers}.items():
            for resource, count in limits.items():
                ids = self._choose(resource, count, reusable.get(resource, [])[:count], pod)
                request = api.AllocateRequest(
                    container_requests=[api.ContainerAllocateRequest(devices_ids=ids)]
                )
                reply = self.plugins[resource].stub.Allocate(request, timeout=_TIMEOUT).container_responses[0]
                pod.held.setdefault(container, {})[resource] = ids, reply
                rest = [id_ for id_ in reusable.get(resource, []) if id_ not in ids]
                reusable[resource] = rest if container in containers else ids + rest
        self.pods[pod.uid] = pod
        self.write_checkpoint()
        self.host.add_pod(pod.uid, name, limit)
        return pod

    def _choose(self, resource: str, count: int, reused: list[str], pod: Pod) -> list[str]:
        containers = (held for other in (*self.pods.values(), pod) for held in other.held.values())
        taken = {id_ for held in containers if resource in held for id_ in held[resource][0]}
        available = reused + [id_ for id_ in self.healthy(resource) if id_ not in taken]
        if len(available) < count:
            raise NotStarted(f"Insufficient {resource}: {count} asked for, {len(available)} free")
        plugin = self.plugins[resource]
        if not plugin.options.get_preferred_allocation_available:
            return available[:count]
        request = api.PreferredAllocationRequest()
        request.container_requests.add(
            available_deviceIDs=available, must_include_deviceIDs=reused, allocation_size=count
        )
        return list(
            plugin.stub.GetPreferredAllocation(request, timeout=_TIMEOUT).container_responses[0].deviceIDs
        )

    def write_checkpoint(self) -> None:
        entries = [
            {
                "PodUID": pod.uid,
                "ContainerName": container,
                "ResourceName": resource,
                "DeviceIDs": {"-1": ids},
                "AllocResp": base64.b64encode(reply.SerializeToString()).decode(),
            }
            for pod in self.pods.values()
            for container, held in pod.held.items()
            for resource, (ids, reply) in held.items()
        ]
        registered = {resource: self.healthy(resource) for resource in list(self.plugins)}
        content = {
            "Data": {"PodDeviceEntries": entries or None, "RegisteredDevices": registered},
            "Checksum": 0,
        }
        path = self.host.plugins / "kubelet_internal_checkpoint"
        write_atomically(path, json.dumps(content).encode(), durable=False)

    def start_containers(self, pod: Pod, **own_env: str) -> None:
        for container, held in pod.held.items():
            env = dict(own_env)
            for resource, (ids, reply) in held.items():
                env |= reply.envs
                if self.plugins[resource].options.pre_start_required:
                    request = api.PreStartContainerRequest(devices_ids=ids)
                    try:
                        self.plugins[resource].stub.PreStartContainer(request, timeout=_TIMEOUT)
                    except grpc.RpcError as error:
                        raise NotStarted(error.details()) from None
            for _, reply in held.values():
                for device in reply.cdi_devices:
                    env |= self._resolve(device.name)
            pod.env[container] = env
            pod.pids[container] = self.host.add_process(pod.uid, pod.name, container, env)

    def _resolve(self, name: str) -> dict[str, str]:
        for path in self.host.cdi.glob("*.json"):
            with contextlib.suppress(NearfitError):
                spec = cdi.read_spec(path)
                for device in spec.devices:
                    if name == f"{spec.kind}={device.name}":
                        shared = cdi.environment(spec.container_edits or {})
                        return shared | cdi.environment(device.container_edits)
        raise NotStarted(f"unresolvable CDI device {name}")

    def delete(self, pod: Pod) -> None:
        """As with the real kubelet, the pod's entries stay in the checkpoint until the next write."""
        del self.pods[pod.uid]
        self.host.remove_pod(pod.uid)
