"""The extender under the real kube-scheduler, with the real node and with nodes that are only objects."""

import json
import random

import pytest

from tests.support.cluster import kubectl
from tests.support.node import HOST, MEMORY, nearfit
from tests.support.scheduler import (
    create_all,
    kube_scheduler,
    node_object,
    our_pod,
    planned_gpus,
    planned_use,
    remove_made_up,
)
from tests.support.standin import gpu, uuid
from tests.support.values import machine
from tests.support.waiting import eventually

pytestmark = pytest.mark.timeout(300)

LISTEN = "127.0.0.1:9481"


@pytest.fixture(scope="module", autouse=True)
def stock(tmp_path_factory):
    with kube_scheduler(tmp_path_factory.mktemp("stock")):
        yield


def on_gpu(index, **more):
    return {"nearfit.io/gpu-uuid": uuid(index), **more}


def test_on_the_real_node(cluster, start_scheduler):
    cluster.standin.describe(gpu(0, 16, numa=0), gpu(1, 16, numa=1))
    node = cluster.start_node(reserved_memory="0")
    offered = {found["id"]: found["allocatable_bytes"] >> 30 for found in node.status()["numa"]}
    size = node.status()["gpus"][0]["allocatable_bytes"] >> 30
    cluster.wait_for_allocatable({MEMORY: 2 * size})
    start_scheduler(listen=LISTEN).ready()
    kubectl("create", "priorityclass", "high", "--value=9")

    def check_plans():
        for name, found in cluster.pods().items():
            if found["spec"]["schedulerName"] == "nearfit" and found["status"]["phase"] == "Running":
                assert cluster.env(name)["NVIDIA_VISIBLE_DEVICES"].split(",") == planned_gpus(found)

    # Left alone, the node would put the second beside the first.
    spreading = {"nearfit.io/soft-constraints": "Spread:9"}
    cluster.run(our_pod("theirs", {MEMORY: 6}, schedulerName="default-scheduler", annotations=on_gpu(0)))
    cluster.run(our_pod("ours", {MEMORY: 7}, annotations=spreading))
    assert cluster.env("ours")["NVIDIA_VISIBLE_DEVICES"] == uuid(1)

    cluster.create(our_pod("wide", {MEMORY: size - 3}), our_pod("deep", {MEMORY: 1, HOST: offered[0] + 1}))
    assert f"{size - 3} GiB" in cluster.unbound_message("wide") and f"{size - 6}" in cluster.unbound_message(
        "wide"
    )
    assert f"{offered[0] + 1} GiB" in cluster.unbound_message("deep") and "NUMA" in cluster.unbound_message(
        "deep"
    )
    assert f"{size - 3} GiB" in kubectl("describe", "pod/wide")
    assert json.loads(nearfit("explain", "wide", "-o", "json").stdout)["nodes"][0][
        "detail"
    ] in cluster.unbound_message("wide")
    cluster.delete("theirs", "deep")
    cluster.wait_until_running("wide")
    check_plans()

    # The totals would do, so kube-scheduler itself sees no cause to preempt.
    cluster.create(our_pod("meek", {MEMORY: size - 5}, priority=None, priorityClassName=never()))
    cluster.unbound_message("meek")
    assert cluster.bound().keys() == {"ours", "wide"}
    cluster.delete("meek")
    cluster.run(our_pod("urgent", {MEMORY: size - 5}, priorityClassName="high"))
    assert len(cluster.pods()) == 2
    check_plans()

    # They would not, so it asks us whom to end.
    cluster.run(our_pod("larger", {MEMORY: size}, priorityClassName="high"))
    assert cluster.pods().keys() == {"urgent", "larger"}
    check_plans()
    assert not node.status()["waiting"] and "waiting for room" not in node.log.read_text()


def never():
    kubectl("create", "priorityclass", "never", "--value=9", "--preemption-policy=Never")
    return "never"


def test_a_burst_oversells_nothing_though_the_scheduler_is_killed_midway(cluster, start_scheduler):
    chance, shape = random.Random(1), machine([(16, 0), (16, 0), (16, 1), (16, 1)], {0: 24, 1: 24})
    sizes = {f"p{n}": {MEMORY: chance.randint(1, 11), HOST: chance.randint(1, 6)} for n in range(500)}
    create_all(node_object(f"n{n}", shape, labels={"made": "up"}) for n in range(40))
    scheduler = start_scheduler(listen=LISTEN).ready()
    try:
        for number, (name, limits) in enumerate(sizes.items()):
            create_all([our_pod(name, limits, nodeSelector={"made": "up"})])
            if number in (150, 330):
                assert scheduler.series("scheduler_calls_total", "verb", "result")["bind", "ok"]
                scheduler.kill()
                scheduler = start_scheduler(listen=LISTEN)

        def settled():
            pods = cluster.pods()
            used = planned_use(pods.values())
            assert all(
                size <= (16 if "GPU" in place else 24) for (_, place), size in used.items()
            ) or pytest.fail(str(used))
            room = [
                (16 - used[f"n{n}", f"GPU-{g}"], 24 - used[f"n{n}", str(g // 2)])
                for n in range(40)
                for g in range(4)
            ]
            left = [sizes[name] for name, found in pods.items() if "nodeName" not in found["spec"]]
            assert not [s for s in left if any(gib >= s[MEMORY] and host >= s[HOST] for gib, host in room)]
            return left

        assert 20 < len(eventually(settled, 120)) < 150
    finally:
        remove_made_up()
