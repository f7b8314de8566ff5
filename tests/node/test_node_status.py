"""The node's condition and its allocatable counts, against an API server that can be made to fail."""

import os
from dataclasses import replace

import pytest

from nearfit.kube.client import ApiServer, Unprocessable
from nearfit.kube.nodes import replace_allocatable
from nearfit.model.gpu_health import gpu_health
from nearfit.model.machine import Gpu, Machine, MissingGpus, Pool
from nearfit.model.names import CORDONED_GPUS, GPUS_HEALTHY
from nearfit.node.controllers.node_status import NodeStatus
from nearfit.node.controllers.node_watch import NodeWatch
from nearfit.node.controllers.write_pacer import WritePacer
from nearfit.node.frontends.deviceplugin.device_lists import DeviceList, Item
from tests.support.api_server import NODE
from tests.support.node import GIB, HOST, MEMORY, PERCENT, WHOLE, nearfit
from tests.support.standin import uuid
from tests.support.waiting import eventually

READY = {"type": "Ready", "status": "True"}
LONG_AGO = "2020-01-01T00:00:00Z"
GPU = Gpu(uuid(0), 0, GIB, GIB)
UNREAD = replace(GPU, cordoned="NVML has not read it yet")
NONE_MISSING = MissingGpus(0, ())


def condition(api):
    return {found["type"]: found for found in api.node_status["conditions"]}[GPUS_HEALTHY]


def devices(healthy, unhealthy=0, **options):
    return DeviceList({str(n): Item(n < healthy) for n in range(healthy + unhealthy)}, **options)


class Writers:
    """The status's two writers with their real threads, on hardware and a clock that the test sets."""

    def __init__(self, api, tasks):
        self.hardware, self.now = Machine((GPU,)), 0
        watch = NodeWatch(ApiServer(api.kubeconfig), NODE)
        self.status = NodeStatus(watch, lambda: self.hardware, lambda: self.now)
        self.publish = self.status.allocatable.on_device_lists
        watch.start(tasks)
        self.status.start(tasks)

    def reconcile(self, *gpus, seconds=1):
        self.hardware, self.now = Machine(gpus), self.now + seconds
        self.status.on_state(None)


@pytest.fixture
def writers(api_server, tasks):
    return Writers(api_server, tasks)


@pytest.mark.parametrize(
    ("machine", "verdict"),
    [
        (Machine((GPU,)), "True GpusHealthy"),
        (Machine((replace(GPU, pool=Pool.NONE, cordoned="it is in MIG mode"),)), "True GpusHealthy"),
        (Machine(), "True NoGpus"),
        (Machine(complete=False, missing=NONE_MISSING), "True NoGpus"),
        (Machine(complete=False, missing=MissingGpus(1, ("0000:1b:00.0",))), "False GpuMissing"),
        (Machine((replace(GPU, fault="it is lost"),), complete=False), "False GpuUnhealthy"),
        (Machine((GPU,), complete=False, nameless=1, missing=NONE_MISSING), "False GpuUnhealthy"),
        (Machine((GPU,), complete=False, nameless=1), None),
        (Machine(complete=False), None),
        (Machine((UNREAD,)), None),
    ],
)
def test_the_condition_for_each_kind_of_machine(machine, verdict):
    health = gpu_health(machine)
    assert (health and f"{health.status} {health.reason}") == verdict


def test_the_condition_follows_the_gpus_and_a_restart_writes_nothing(rig, api_server):
    api_server.set_node_status(conditions=[READY])
    api_server.label({}, {CORDONED_GPUS: "0"})
    node = rig.start(api_server.env, api_server="auto")
    eventually(lambda: condition(api_server)["status"] == "True")

    rig.standin.also("xid gpu=1 code=119")

    eventually(lambda: condition(api_server)["status"] == "False")
    assert condition(api_server)["reason"] == "GpuUnhealthy"
    assert condition(api_server)["message"].startswith(f"GPU 1 ({uuid(1)}) is unhealthy: it raised Xid 119")
    node.kill()
    api_server.set_node_status(conditions=[READY, condition(api_server) | {"lastTransitionTime": LONG_AGO}])
    rig.standin.also()
    node = rig.start(api_server.env)
    node.reconciles(2)
    assert len(api_server.written("status")) == 2

    api_server.set_node_status(conditions=[READY])
    eventually(lambda: condition(api_server)["lastTransitionTime"] == LONG_AGO)

    assert nearfit("clear-hold", "1", "--state-dir", node.state).returncode == 0
    eventually(lambda: condition(api_server)["status"] == "True")
    assert condition(api_server)["lastTransitionTime"] > LONG_AGO
    assert READY in api_server.node_status["conditions"]


def test_a_driver_that_stays_silent_makes_the_condition_unknown_only_after_a_minute(api_server, writers):
    writers.reconcile(GPU)
    eventually(lambda: condition(api_server)["status"] == "True")
    writers.reconcile(UNREAD, seconds=59)
    api_server.set_node_status(conditions=[])
    assert eventually(lambda: condition(api_server))["status"] == "True"

    writers.reconcile(UNREAD, seconds=2)

    eventually(lambda: condition(api_server)["status"] == "Unknown")


def test_a_new_message_is_not_a_transition(api_server, tasks):
    old = {"type": GPUS_HEALTHY, "status": "False", "lastTransitionTime": LONG_AGO}
    api_server.set_node_status(conditions=[old])
    writers = Writers(api_server, tasks)
    for fault in ("it is lost", "it needs a reset"):
        writers.reconcile(replace(GPU, fault=fault))
        eventually(lambda fault=fault: fault in condition(api_server)["message"])
        assert condition(api_server)["lastTransitionTime"] == LONG_AGO


def test_without_the_right_to_patch_the_status_it_warns_once_and_the_rest_works(rig, api_server):
    api_server.statuses = {"status": 403}
    api_server.set_node_status(allocatable={MEMORY: "158"})
    api_server.label({}, {CORDONED_GPUS: "0"})
    node = rig.start(api_server.env, api_server="auto")

    eventually(lambda: len(api_server.written("refused status")) >= 4)

    [warning] = eventually(lambda: node.status()["warnings"])
    assert "allow nearfit to patch nodes/status" in warning and node.log.read_text().count(warning) == 1
    assert api_server.labels and len(rig.kubelet.healthy(MEMORY)) == 79 and node.is_ready()
    api_server.statuses = {}
    eventually(lambda: not node.status()["warnings"])
    eventually(lambda: condition(api_server) and api_server.node_status["allocatable"] == {MEMORY: "79"})


def test_unlabel_takes_our_condition_and_leaves_the_others_and_the_cordons(api_server):
    api_server.set_node_status(conditions=[{"type": GPUS_HEALTHY, "status": "True"}, READY])
    api_server.label({}, {CORDONED_GPUS: "0"})
    assert nearfit("unlabel", env=os.environ | api_server.env).stdout == "Nodes unlabelled: 1\n"
    assert (api_server.node_status["conditions"], api_server.annotations) == ([READY], {CORDONED_GPUS: "0"})


def test_only_our_own_counts_that_are_too_high_are_lowered(api_server, writers):
    counts = {MEMORY: "1k", PERCENT: "100", WHOLE: "8", "cpu": "3500m", "example.com/other": "5"}
    api_server.set_node_status(allocatable=counts)

    writers.publish(
        {
            MEMORY: devices(900, 100),
            PERCENT: devices(200),
            HOST: devices(1),
            WHOLE: devices(1, contested=True),
        }
    )

    eventually(lambda: api_server.node_status["allocatable"] == counts | {MEMORY: "900"})


def test_a_resource_of_our_own_name_that_has_no_list_any_more_is_lowered_to_nothing(api_server, writers):
    api_server.set_node_status(allocatable={MEMORY: "10", WHOLE: "2"})
    writers.publish({MEMORY: devices(10), WHOLE: devices(2)})
    writers.publish({})
    eventually(lambda: api_server.node_status["allocatable"] == {MEMORY: "0", WHOLE: "2"})


def test_the_lists_of_a_start_lower_nothing_until_every_gpu_has_been_read(api_server, writers):
    api_server.set_node_status(allocatable={MEMORY: "10", PERCENT: "200"})
    for writers.hardware in (Machine(complete=False), Machine((UNREAD,))):
        writers.publish({MEMORY: devices(1), PERCENT: devices(1), HOST: devices(1)})
    writers.reconcile(GPU)
    eventually(lambda: condition(api_server))

    writers.publish({MEMORY: devices(10), PERCENT: devices(100)})

    eventually(lambda: api_server.node_status["allocatable"] == {MEMORY: "10", PERCENT: "100"})


def test_a_count_that_a_late_report_raises_is_lowered_again(api_server, writers):
    writers.publish({WHOLE: devices(3)})
    for _ in range(2):
        api_server.set_node_status(allocatable={WHOLE: "4"})
        eventually(lambda: api_server.node_status["allocatable"] == {WHOLE: "3"})


def test_a_count_that_fell_since_it_was_seen_is_not_raised(api_server):
    api_server.set_node_status(allocatable={WHOLE: "0"})
    with pytest.raises(Unprocessable):
        replace_allocatable(ApiServer(api_server.kubeconfig), NODE, {WHOLE: "8"}, {WHOLE: 7})
    assert api_server.node_status["allocatable"] == {WHOLE: "0"}


def pauses(pacer, count, *, failed=False, new_goals=False):
    """The pause before each of so many writes, each made as soon as it is allowed."""
    now, found = 0, []
    for _ in range(count):
        if new_goals:
            pacer.on_new_goal()
        found.append(pacer.delay(now))
        now += found[-1]
        pacer.on_write(now, failed=failed)
    return found


def test_after_a_burst_there_is_one_write_a_second():
    assert pauses(WritePacer(3), 6, new_goals=True) == [0, 0, 0, 1, 1, 1]


def test_failures_slow_the_writes_down_even_if_the_goal_changes():
    assert pauses(WritePacer(3), 9, failed=True, new_goals=True) == [0, 1, 2, 4, 8, 16, 32, 60, 60]


def test_a_fight_slows_the_writes_down_until_the_goal_changes():
    pacer = WritePacer(3)
    fight = pauses(pacer, 10)
    assert fight == [0, 0, 1, 2, 4, 8, 16, 32, 60, 60]
    pacer.on_new_goal()
    assert pacer.delay(sum(fight)) == 0
