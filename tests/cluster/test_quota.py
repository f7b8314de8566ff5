"""What the manual says of quotas and capacity, on the real API server and eight GPUs of 79 GiB."""

import json
import re
import subprocess

import pytest

from tests.support.cluster import DEPLOY, container, kubectl, pod, refusal
from tests.support.node import COUNT, GIB, HOST, MEMORY, PERCENT, WHOLE
from tests.support.standin import gpu, uuid
from tests.support.waiting import eventually

pytestmark = pytest.mark.timeout(300)

TEAM = "team-a"
EXAMPLE = DEPLOY / "examples/quota.yaml"


def in_team(*args, stdin=None):
    return kubectl("-n", TEAM, *args, stdin=stdin)


def objection(*containers, **spec):
    """Why the API server would refuse such a pod. Empty if it would not."""
    manifest = json.dumps(pod("new", *containers, **spec))
    return refusal("-n", TEAM, "create", "--dry-run=server", "-f", "-", stdin=manifest)


def run(name, *containers, **spec):
    in_team("create", "-f", "-", stdin=json.dumps(pod(name, *containers, **spec)))
    in_team("wait", "--for=condition=Ready", f"pod/{name}", "--timeout=100s")


def init(limits, name="init"):
    return container(limits, name, script="true")


def quota_used():
    return json.loads(eventually(lambda: in_team("get", "quota/gpu", "-o=jsonpath={.status.used}")))


def set_quota(hard):
    in_team("create", "quota", "gpu", "--hard=" + ",".join(f"{key}={value}" for key, value in hard.items()))
    quota_used()


@pytest.fixture
def team(cluster):
    if refusal("get", "namespace", TEAM):
        kubectl("create", "namespace", TEAM)
    eventually(lambda: not objection(container({})))
    yield
    in_team("delete", "pods,quota", "--all")
    kubectl("label", "namespace", TEAM, "gpu-quota-")
    in_team("delete", "-f", EXAMPLE, "--ignore-not-found")
    eventually(lambda: not objection(container({}), initContainers=[init({MEMORY: 1})]))


@pytest.fixture
def example(team):
    """Applied with the page's own commands."""
    page = (DEPLOY.parent / "docs/quotas.md").read_text()
    [commands] = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    subprocess.run(["bash", "-ec", commands], cwd=DEPLOY.parent, check=True)
    quota_used()
    eventually(lambda: "an init container" in objection(container({}), initContainers=[init({MEMORY: 1})]))


@pytest.fixture
def allocated(cluster, team):
    """Starts the node, and returns a function that gives the GiB and percent allocated on each GPU in use."""
    cluster.standin.describe(*map(gpu, range(8)))
    node = cluster.start_node()
    cluster.wait_for_allocatable({MEMORY: 8 * 79})

    def on_each_gpu():
        memory = node.series("gpu_memory_assigned_bytes", "gpu")
        compute = node.series("gpu_compute_assigned_ratio", "gpu")
        return sorted((size / GIB, compute[index] * 100) for index, size in memory.items() if size)

    yield on_each_gpu
    in_team("delete", "pods", "--all")
    eventually(lambda: on_each_gpu() == [], 40)


def test_the_example_refuses_every_way_to_request_too_much(example):
    too_much = [
        (MEMORY, {MEMORY: 81}),
        (MEMORY, {MEMORY: 160, COUNT: 4}),
        (PERCENT, {PERCENT: 200}),
        (PERCENT, {MEMORY: 4, PERCENT: 400}),
        (PERCENT, {MEMORY: 4, PERCENT: 104, COUNT: 4}),
        (WHOLE, {WHOLE: 1}),
        (HOST, {HOST: 129}),
    ]
    for resource, limits in too_much:
        assert f"exceeded quota: gpu, requested: requests.{resource}=" in objection(container(limits))

    one_gpu = {MEMORY: 1, PERCENT: 100}
    sidecar = container(one_gpu, "sidecar", restartPolicy="Always")
    assert "exceeded quota" in objection(container(one_gpu), container(one_gpu, "second"))
    assert "exceeded quota" in objection(container(one_gpu), initContainers=[sidecar])
    assert "exceeded quota" in objection(container({}), initContainers=[init({WHOLE: 1})])
    assert "an init container requests" in objection(container(one_gpu), initContainers=[init(one_gpu)])


def test_the_example_admits_what_it_can_count_and_leaves_other_namespaces_alone(example):
    sidecar = container({MEMORY: 40}, "sidecar", restartPolicy="Always")
    plain = {"name": "plain", "image": "lab.test/busybox:1"}
    others = [plain, init({"cpu": 1}), init({MEMORY: 0}, "zero"), init({HOST: 1}, "host"), sidecar]

    assert objection(container({MEMORY: 40, PERCENT: 100, HOST: 128}), initContainers=others) == ""
    elsewhere = json.dumps(pod("new", container({}), initContainers=[init({MEMORY: 1})]))
    assert refusal("create", "--dry-run=server", "-f", "-", stdin=elsewhere) == ""


def test_the_example_allows_one_gpu_by_memory_and_one_by_percent_and_then_nothing(example, allocated):
    run("memory", container({MEMORY: 79}))
    run("percent", container({MEMORY: 1, PERCENT: 100}))

    eventually(lambda: allocated() == [(1, 100), (79, 0)])
    assert "exceeded quota" in objection(container({MEMORY: 1}))


def test_annotations_and_a_gpu_count_spread_slices_but_add_nothing_to_them(example, allocated):
    run("named", container({MEMORY: 1}), annotations={"nearfit.io/gpu-uuid": uuid(7)})
    run("count", container({MEMORY: 4, COUNT: 4}), annotations={"nearfit.io/gpu-policy": "spread"})
    run("spread", container({MEMORY: 1}), annotations={"nearfit.io/gpu-policy": "spread"})

    eventually(lambda: allocated() == [(1, 0)] * 6)
    assert quota_used()[f"requests.{MEMORY}"] == "6"


def test_a_quota_on_memory_and_gpu_count_lets_a_small_pod_take_four_gpus(allocated):
    set_quota({f"requests.{MEMORY}": 10, f"requests.{COUNT}": 1})

    eventually(lambda: "exceeded quota" in objection(container({MEMORY: 4, COUNT: 4})))
    run("small", container({MEMORY: 4, PERCENT: 400}))

    eventually(lambda: allocated() == [(1, 100)] * 4)


@pytest.mark.parametrize("prefix", ["limits.", ""])
def test_a_key_without_the_requests_prefix_limits_nothing(team, prefix):
    set_quota({prefix + MEMORY: 1, f"requests.{PERCENT}": 1})

    eventually(lambda: "exceeded quota" in objection(container({MEMORY: 1, PERCENT: 2})))
    assert objection(container({MEMORY: 79})) == ""


def test_without_the_label_init_containers_get_more_than_the_quota_counts(example, allocated):
    kubectl("label", "namespace", TEAM, "gpu-quota-")
    wide = [init({MEMORY: 80, COUNT: 8})]
    eventually(lambda: not objection(container({MEMORY: 79}), initContainers=wide))

    run("wide", container({MEMORY: 79}), initContainers=wide)
    eventually(lambda: allocated() == [(10, 0)] * 7 + [(79, 0)])

    in_team("delete", "pod/wide")
    eventually(lambda: allocated() == [] and quota_used()[f"requests.{MEMORY}"] == "0", 40)
    one_gpu = {MEMORY: 1, PERCENT: 100}
    plan = {"nearfit.io/plan": json.dumps({"gpus": {"main": [uuid(0)], "init": [uuid(1)]}, "numa": {}})}

    run("planned", container(one_gpu), initContainers=[init(one_gpu)], annotations=plan)
    eventually(lambda: allocated() == [(1, 100)] * 2)


def test_describe_node_shows_both_meanings_of_gpu_count_as_the_manual_does(allocated):
    page = (DEPLOY.parent / "docs/node.md").read_text()
    [sample] = re.findall(r"```\n(Labels:.*?)```", page, re.DOTALL)

    def figures(text):
        return set(re.findall(r"(nearfit\.io/gpu-[\w-]+)([=:]) *(\d+)$", text, re.MULTILINE))

    assert {(COUNT, "=", "8"), (COUNT, ":", "632")} <= figures(sample)
    eventually(lambda: figures(kubectl("describe", "node/lab")) == figures(sample))
