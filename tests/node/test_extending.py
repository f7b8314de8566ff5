"""A new API is one front end, and a new kind of limit is one enforcer. Neither changes the manager."""

import pytest

from nearfit.formats import annotation
from nearfit.model.allocation import QRM, SLICES, Allocation, DeviceShare, Source
from nearfit.model.errors import NearfitError
from nearfit.model.limits import InForce, Limit, ShareSample
from nearfit.model.request import ContainerRequest, PodRequest
from nearfit.node.frontends.deviceplugin.slices import Refused
from nearfit.node.manager.protocols import Enforcer, Frontend
from nearfit.node.manager.transaction import Transaction
from nearfit.placement.fit import Refusal
from tests.support.node import GIB, HOST, MEMORY, WHOLE
from tests.support.rigs import gpus_of
from tests.support.standin import uuid

TICKETS = Source("tickets")


class Tickets(Frontend):
    """A toy API: each file in a directory asks for the GiB that it holds, until the file is removed."""

    def __init__(self, directory):
        self.directory, self.wanted, self.answers, self.free = directory, {}, {}, None

    def refresh(self, pods):
        self.wanted = {path.name: int(path.read_text()) for path in sorted(self.directory.iterdir())}

    def sync(self, transaction, pods):
        transaction.release(TICKETS, transaction.state.of(TICKETS).keys() - self.wanted.keys())

    def admit(self, transaction, pods):
        for name, gib in self.wanted.items():
            request = PodRequest(name, (ContainerRequest("main", 1, gib * GIB, 0, GIB),), source=TICKETS)
            self.answers[name] = transaction.allocate(request)

    def publish(self, state, pods):
        self.free = [(gpu.allocatable - state.load(gpu.uuid).memory) // GIB for gpu in state.machine.gpus]


class Quota(Enforcer):
    """A toy limit: a file for each pod, and a variable in each container."""

    def __init__(self, directory):
        self.directory, self.is_broken = directory, False

    def apply(self, allocation, state, pods):
        if self.is_broken:
            raise NearfitError("the quota cannot be set")
        (self.directory / allocation.pod).touch()

    def edits(self, allocation, share):
        return [{"env": [f"QUOTA={share.memory // GIB}"]}]

    def reconcile(self, state, pods):
        for path in self.directory.iterdir():
            if not state.of_pod(path.name):
                path.unlink()

    def in_force(self, sample):
        return InForce(compute=Limit.DEVICE if (self.directory / sample.share.pod).exists() else Limit.NONE)

    def warnings(self):
        return ["The quota is broken."] if self.is_broken else []


@pytest.fixture
def own_dir(tmp_path):
    (tmp_path / "own").mkdir()
    return tmp_path / "own"


@pytest.fixture
def tickets(desk, own_dir):
    desk.start()
    desk.manager.frontends.append(frontend := Tickets(own_dir))
    return frontend


def test_a_new_front_end_shares_the_gpus_with_the_device_plugin(desk, tickets):
    pod = desk.run("a", {MEMORY: 50})
    for name in ("first", "second"):
        (tickets.directory / name).write_text("50")
    desk.tick()

    assert (gpus_of(pod), tickets.answers["first"].devices[0].gpus) == ([0], (uuid(1),))
    assert "needs 50 GiB on one GPU; the best has 30" in tickets.answers["second"].reason
    assert tickets.free == [30, 30]
    with pytest.raises(Refused, match="the best has 30"):
        desk.run("b", {MEMORY: 40})

    for name in ("first", "second"):
        (tickets.directory / name).unlink()
    desk.tick()
    assert (tickets.free, desk.state.waiting) == ([30, 40], {})


def test_its_allocations_outlast_a_restart_and_reach_the_scheduler(desk, tickets):
    pod = desk.run("a", {MEMORY: 10})
    # The same UID under two sources is two allocations.
    (tickets.directory / pod.uid).write_text("20")
    desk.tick()
    before = desk.state.allocations

    desk.start()

    assert desk.state.allocations == before and before.keys() == {SLICES, TICKETS}
    published = annotation.decode(annotation.encode(desk.state, 0)).state
    assert published.of(TICKETS)[pod.uid].devices == before[TICKETS][pod.uid].devices
    assert (published.sliced, published.numa_assigned) == (desk.state.sliced, desk.state.numa_assigned)


@pytest.mark.parametrize(
    ("devices", "numa", "refusal"),
    [
        ([DeviceShare("main", (uuid(0),), 30 * GIB, 0)], {0: 64 * GIB}, None),
        ([DeviceShare("main", (uuid(0),), 31 * GIB, 0)], {}, "GPU 0 has no room for 31 GiB"),
        ([DeviceShare.of_whole("main", [uuid(0)])], {}, "GPU 0 has no room for 80 GiB at 100%"),
        ([DeviceShare.of_whole("main", [uuid(1)])], {}, "GPU 1 is for the kubelet to give out"),
        ([DeviceShare.of_whole("main", [uuid(2)])], {}, None),
        ([DeviceShare.of_whole("main", [uuid(7)])], {}, "the node does not have it"),
        ([], {0: 65 * GIB}, "NUMA node 0 has 64 GiB free, and 65 is needed"),
    ],
)
def test_a_choice_that_was_made_elsewhere_is_adopted_only_if_it_fits(desk, devices, numa, refusal):
    desk.gpus((80, 0), (80, 1), (80, 1))
    desk.start(whole_gpus="1")
    desk.run("slice", {MEMORY: 50})
    desk.run("whole", {WHOLE: 1})
    desk.tick()
    chosen = Allocation("claim", tuple(devices), numa, source=TICKETS)

    outcome = desk.manager.update(lambda transaction: transaction.adopt(chosen))

    if refusal:
        assert isinstance(outcome, Refusal) and refusal in outcome.reason
    assert desk.state.of(TICKETS) == ({} if refusal else {"claim": chosen})


def test_a_numa_node_that_has_a_tenant_is_not_adopted_exclusively(desk):
    desk.start()
    node = int(desk.mems(desk.run("a", {HOST: 1})))

    def adopt(node):
        chosen = Allocation("b", numa={node: GIB}, source=QRM, exclusive_numa=True)
        return Transaction(desk.state).adopt(chosen)

    assert "another pod has memory on it" in adopt(node).reason
    assert isinstance(adopt(1 - node), Allocation)


def test_a_new_enforcer_limits_a_container_from_its_start_to_its_end(desk, own_dir):
    desk.start()
    desk.manager.enforcers.append(Quota(own_dir))

    pod = desk.run("a", {MEMORY: 10})

    [share] = desk.state.container_gpus()
    sample = ShareSample(share, {}, all_mps=False, is_measured=True)
    assert pod.env["main"]["QUOTA"] == "10"
    assert desk.manager.in_force(sample) == InForce(Limit.WATCHDOG, Limit.DEVICE)
    desk.kubelet.delete(pod)
    desk.tick()
    assert desk.manager.in_force(sample).compute is Limit.NONE


def test_a_container_does_not_start_while_an_enforcer_fails(desk, own_dir):
    desk.start()
    desk.manager.enforcers.append(quota := Quota(own_dir))
    quota.is_broken = True
    pod = desk.kubelet.admit("a", {"main": {MEMORY: 10}})

    with pytest.raises(NearfitError, match="the quota cannot be set"):
        desk.kubelet.start_containers(pod)
    desk.tick(3)
    assert "The quota is broken." in desk.warnings() and not list(desk.host.cdi.glob("*pod-*"))

    quota.is_broken = False
    desk.tick(3)
    assert desk.warnings() == "" and list(desk.host.cdi.glob("*pod-*"))
