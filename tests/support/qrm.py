"""A QRM caller that goes in the documented order: register, hints, merge, allocate, reconcile, remove."""

import json
from concurrent.futures import ThreadPoolExecutor

import grpc

from nearfit._proto.pluginregistration import api_pb2 as watcher
from nearfit._proto.pluginregistration import api_pb2_grpc as watcher_rpc
from nearfit._proto.qrm import api_pb2 as api
from nearfit._proto.qrm import api_pb2_grpc as rpc
from nearfit.config.node import load_settings
from nearfit.node.frontends.qrm.requests import Reader
from nearfit.placement.qrm.policy import allocate
from tests.support.node import GIB
from tests.support.waiting import eventually

SOCKET = "nearfit-qrm-memory.sock"
LEVEL = "katalyst.kubewharf.io/qos_level"
ENHANCEMENT = "katalyst.kubewharf.io/memory_enhancement"
TOTAL = "pod.kubernetes.io/pod-aggregated-requests"
RESIZING = {"pod.kubernetes.io/inplace-update-resizing": "true"}


def qos(level, **enhancements):
    return {
        LEVEL: f"{level}_cores",
        ENHANCEMENT: json.dumps({f"numa_{k}": v for k, v in enhancements.items()}),
    }


BOUND = qos("shared", binding="true")
DEDICATED = qos("dedicated", binding="true")
EXCLUSIVE = qos("dedicated", binding="true", exclusive="true")


def total(gib):
    return {TOTAL: json.dumps({"memory": f"{gib}Gi"})}


def request(pod, gib, annotations=None, hint=None, container="main", **fields):
    """With no container, it is for the whole pod."""
    fields = {"pod_uid": pod, "pod_namespace": "default", "pod_name": pod, "resource_name": "memory"} | fields
    fields = {"resource_requests": {"memory": gib * GIB}, "annotations": annotations} | fields
    fields |= {} if hint is None else {"hint": {"nodes": hint, "preferred": True}}
    if container is None:
        return api.PodResourceRequest(**fields)
    kind = {"main": api.MAIN, "init": api.INIT}.get(container, api.SIDECAR)
    return api.ResourceRequest(**{"container_name": container, "container_type": kind} | fields)


def granted(allocation):
    info = allocation.resource_allocation["memory"]
    return info.allocation_result, info.allocated_quantity / GIB


class Caller:
    def __init__(self, directory):
        self.directory = directory
        self.stub = self._channel = self._server = None
        self.registrations = []

    def _dial(self, name=SOCKET):
        self._channel = grpc.insecure_channel(
            f"unix:{self.directory / name}", [("grpc.use_local_subchannel_pool", 1)]
        )
        self.stub = rpc.ResourcePluginStub(self._channel)
        return self._channel

    def discover(self, refusal=""):
        """As a watcher does for each new socket."""

        def info():
            try:
                return watcher_rpc.RegistrationStub(self._dial()).GetInfo(watcher.InfoRequest(), timeout=10)
            except grpc.RpcError:
                return None

        found = eventually(info)
        self.registrations.append((found, self.stub.GetResourcePluginOptions(api.Empty(), timeout=10)))
        status = watcher.RegistrationStatus(plugin_registered=not refusal, error=refusal)
        watcher_rpc.RegistrationStub(self._channel).NotifyRegistrationStatus(status, timeout=10)
        return self

    def listen(self):
        """As a caller does that starts with its own socket."""
        self.close()
        self.directory.mkdir(parents=True, exist_ok=True)
        for path in self.directory.iterdir():
            path.unlink(missing_ok=True)
        self._server = grpc.server(ThreadPoolExecutor(2))
        rpc.add_RegistrationServicer_to_server(self, self._server)
        self._server.add_insecure_port(f"unix:{self.directory}/kubelet.sock")
        self._server.start()
        return self

    def Register(self, message, context):
        self._dial(message.endpoint)
        self.stub.GetResourcePluginOptions(api.Empty(), timeout=10)
        self.registrations.append(message)
        return api.Empty()

    def close(self):
        if self._server:
            self._server.stop(None).wait()

    def hints(self, *args, **fields):
        """Each set with whether it is preferred; None for no preference."""
        message = request(*args, **fields)
        is_pod = isinstance(message, api.PodResourceRequest)
        reply = (self.stub.GetPodTopologyHints if is_pod else self.stub.GetTopologyHints)(message, timeout=10)
        if "memory" not in reply.resource_hints:
            return None
        return {tuple(hint.nodes): hint.preferred for hint in reply.resource_hints["memory"].hints}

    def allocate(self, *args, **fields):
        """The set and the GiB; None for no result."""
        message = request(*args, **fields)
        is_pod = isinstance(message, api.PodResourceRequest)
        self.reply = (self.stub.AllocateForPod if is_pod else self.stub.Allocate)(message, timeout=10)
        return granted(self.reply.allocation_result) if self.reply.HasField("allocation_result") else None

    def admit(self, pod, gib, annotations=None, near=None, **fields):
        """`near` is another provider's hint, such as the node of a whole GPU."""
        hints = self.hints(pod, gib, annotations, **fields)
        merged = [nodes for nodes in hints or () if near is None or near in nodes]
        best = min(merged, key=lambda nodes: (not hints[nodes], len(nodes), nodes)) if hints else ()
        return self.allocate(pod, gib, annotations, best, **fields)

    def listing(self):
        reply = self.stub.GetResourcesAllocation(api.GetResourcesAllocationRequest(), timeout=10)
        return {
            f"{pod}/{name}": found
            for pod, some in reply.pod_resources.items()
            for name, found in some.container_resources.items()
        }

    def reconcile(self):
        return {key: granted(found) for key, found in self.listing().items()}

    def remove(self, pod):
        self.stub.RemovePod(api.RemovePodRequest(pod_uid=pod), timeout=10)

    def allocatable(self):
        message = api.GetTopologyAwareAllocatableResourcesRequest()
        found = self.stub.GetTopologyAwareAllocatableResources(message, timeout=10).allocatable_resources[
            "memory"
        ]
        return [each.resource_value / GIB for each in found.topology_aware_allocatable_quantity_list]


def admit_at_desk(desk, uid, *args):
    """Allocates 1 GiB with no socket."""
    read = Reader(load_settings(desk.flags, {}), {}).read(request(uid, 1, *args))
    chosen = allocate(desk.state, read.request).allocation
    assert desk.manager.update(lambda transaction: transaction.adopt(chosen)) == chosen


def lay_out(rig, sizes, sockets):
    """One CPU for each node."""
    for node, (gib, socket) in enumerate(zip(sizes, sockets, strict=True)):
        row = [10 if other == node else 12 if there == socket else 32 for other, there in enumerate(sockets)]
        rig.numa((node, gib, str(node), row, socket))


def serve(rig, env=None, **flags):
    """Starts the node, and registers it. By default it has four nodes that offer 7 GiB, on two sockets."""
    if not (rig.host.root / "sys/devices").exists():
        lay_out(rig, [8] * 4, [0, 0, 1, 1])
    rig.flags |= {
        key: value for key, value in {"apis": "qrm", "gpu-backend": "none"}.items() if key not in rig.flags
    }
    rig.kubelet.plugins = {}
    rig.launch(env, **flags).url()
    caller = Caller(rig.host.root / "kubelet/plugins_registry").discover()
    rig.wait_until_served()
    return caller
