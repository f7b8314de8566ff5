"""Two ways to run the node on a simulated host: as a process, and in this one under a set clock."""

import asyncio
import contextlib
import socket
import uuid as uuids
from types import SimpleNamespace

from nearfit.config.node import load_settings
from nearfit.host.gpus import Device, DeviceInventory, GpuSource, Reading
from nearfit.host.inventory import Inventory
from nearfit.model.names import COUNTED_RESOURCES
from nearfit.node.assembly import Node as Assembly
from nearfit.node.frontends.deviceplugin.device_lists import DeviceList
from nearfit.node.frontends.deviceplugin.servicers import listing
from nearfit.node.manager.manager import ResourceManager
from nearfit.node.manager.store import StateStore
from nearfit.runtime.tasks import TaskRunner
from nearfit.simulation.host import SimulatedHost
from nearfit.simulation.kubelet import Connection, NotStarted, SimulatedKubelet
from tests.support import toolkit
from tests.support.node import GIB, WHOLE, Node
from tests.support.standin import gpu, uuid
from tests.support.waiting import eventually


class _Simulated:
    """Two NUMA nodes that offer 64 GiB each, unless `numa` says otherwise."""

    def __init__(self, root):
        self.host = SimulatedHost(root)
        self.kubelet = SimulatedKubelet(self.host)
        self.toolkit = root / "toolkit/nvidia.json"
        toolkit.write(self.toolkit, toolkit.spec({str(minor): minor for minor in range(64)}))
        self.flags = self.host.flags() | {"toolkit-cdi-dirs": str(self.toolkit.parent)}

    def numa(self, *nodes):
        """Each is an id, its GiB, its CPUs and its row of distances."""
        for node in nodes:
            self.host.add_numa_node(*node)

    def prepare(self, flags):
        if not (self.host.root / "sys/devices").exists():
            self.numa((0, 65, "0-3", [10, 21]), (1, 65, "4-7", [21, 10]))
        self.flags |= {key.replace("_", "-"): str(value) for key, value in flags.items()}

    def run(self, name, limits):
        pod = self.kubelet.admit(name, {"main": limits})
        self.kubelet.start_containers(pod)
        return pod

    def mems(self, pod):
        return (self.host.cgroup(pod.uid) / "cpuset.mems").read_text().strip()


def gpus_of(pod, container="main"):
    return [int(text.split("-")[1], 16) for text in pod.env[container]["NEARFIT_GPU_UUIDS"].split(",")]


def force_delete(desk, pod):
    """The kubelet forgets it, and its processes run on."""
    del desk.kubelet.pods[pod.uid]


def is_held_back(desk, pod):
    try:
        desk.kubelet.start_containers(pod)
    except NotStarted as error:
        assert "unresolvable CDI device nearfit.io/gate=waiting-for-its-gpu" in str(error)
        return True
    return False


@contextlib.contextmanager
def listening(path):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(path))
        server.listen(128)
        yield


class Rig(_Simulated):
    """The real process, over real gRPC, with the real pynvml on the stand-in."""

    def __init__(self, root, standin):
        super().__init__(root)
        self.standin = standin
        self.nodes = []
        standin.describe(gpu(0, numa=0), gpu(1, numa=1))
        self.kubelet.start()

    def launch(self, env=None, **flags):
        self.prepare(flags)
        log = self.host.root / f"node-{len(self.nodes)}.log"
        self.node = Node(self.flags, log, self.standin.env | (env or {}))
        self.nodes.append(self.node)
        return self.node

    def start(self, env=None, **flags):
        self.kubelet.plugins = {}
        self.launch(env, **flags)
        self.wait_until_served()
        return self.node

    def start_exporter(self, env=None, **flags):
        self.prepare(flags)
        flags = {
            key: value for key, value in self.flags.items() if "cdi" not in key and "katalyst" not in key
        }
        self.node = Node(flags, self.host.root / "exporter.log", self.standin.env | (env or {}), "exporter")
        self.nodes.append(self.node)
        self.node.url()
        return self.node

    def outsider(self, name, *containers):
        """A pod of some other plugin's, or of none. Returns its UID and its containers' PIDs."""
        uid = str(uuids.uuid4())
        self.host.add_pod(uid, name, None)
        return uid, *(self.host.add_process(uid, name, container, {}) for container in containers or ["main"])

    def wait_until_served(self):
        eventually(
            lambda: self.node.is_ready() and all(map(self.kubelet.is_served, list(self.kubelet.plugins)))
        )

    def close(self):
        for node in self.nodes:
            node.kill()
            print(node.log.read_text())
        self.kubelet.stop()
        assert not any("Traceback" in node.log.read_text() for node in self.nodes)


async def _abort(code, details):
    raise NotStarted(details)


class Desk(_Simulated):
    """The node's real parts and files, with no threads. Nothing happens between one call and the next."""

    def __init__(self, root):
        super().__init__(root)
        self.now = 0.0
        self.store = None
        self.used = {}
        self.source = GpuSource(1.0)
        self.gpus((80, 0), (80, 1))

    def gpus(self, *sizes_and_nodes):
        devices = {
            i: Device(i, uuid(i), "Test", gib * GIB, minor=i, near_nodes=() if node is None else (node,))
            for i, (gib, node) in enumerate(sizes_and_nodes)
        }
        self.source.inventory = DeviceInventory(len(devices), devices)
        self.faults = {}

    def start(self, api=None, **flags):
        """After a crash too: nothing is saved on the way out."""
        self.stop()
        self.prepare(flags)
        settings = load_settings(self.flags, {})
        self.store = StateStore(settings.state_dir)
        inventory = Inventory(settings, self.source, lambda: self.now)
        self.tasks, clock = TaskRunner(), lambda: self.now
        self.manager = ResourceManager(
            settings, self.store, inventory, api, self.tasks, clock, lambda: self.used
        )
        self.node = Assembly(settings, self.manager, self.source, api, {}, self.tasks, clock=clock)
        self.plugin = self.node.device_plugin
        self.servicers = {name: self.plugin.new_servicer(name) for name in (*COUNTED_RESOURCES, WHOLE)}
        self.whole = self.servicers[WHOLE]
        self.tick(0)

    def stop(self):
        if self.store:
            assert not self.tasks.stop()
            self.store.close()
            self.store = None

    def tick(self, seconds=1):
        self.now += seconds
        self.source.readings = {
            d.uuid: Reading(d.uuid, self.now, fault=self.faults.get(i, ""))
            for i, d in self.source.inventory.devices.items()
        }
        self.manager.reconcile()
        lists = self.plugin.server.device_lists
        for resource, servicer in self.servicers.items():
            servicer.publish(lists.get(resource, DeviceList({})))
        self.kubelet.plugins = {
            resource: Connection(
                None,
                self._stub(resource),
                self.servicers[resource].options,
                list(listing(devices.items).devices),
            )
            for resource, devices in lists.items()
            if not devices.contested
        }

    def _stub(self, resource):
        """It calls the product as gRPC would, but on this thread."""

        def calling(method):
            return lambda request, timeout: asyncio.run(method(request, SimpleNamespace(abort=_abort)))

        def pre_start(request, timeout):
            self.plugin.prepare(resource, frozenset(request.devices_ids))

        servicer = self.servicers[resource]
        return SimpleNamespace(
            GetPreferredAllocation=calling(servicer.GetPreferredAllocation),
            Allocate=calling(servicer.Allocate),
            PreStartContainer=pre_start,
        )

    @property
    def state(self):
        return self.store.state

    def warnings(self):
        return "\n".join(self.manager.conditions.current())

    def reboot(self):
        """The kubelet's checkpoint and ours survive. Cgroups, processes and CDI specs do not."""
        self.stop()
        self.host.new_boot()
        for pod in self.kubelet.pods.values():
            self.host.remove_pod(pod.uid)
        for spec in self.host.cdi.glob("*"):
            spec.unlink()

    def bring_back(self, pod):
        self.host.add_pod(pod.uid, pod.name, pod.memory_limit)
        self.kubelet.start_containers(pod)
