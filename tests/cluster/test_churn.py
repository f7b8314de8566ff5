"""Pods of both kinds churn through one pool, on the chart's defaults. Run hack/lab/build-image first."""

import collections
import json
import os
import random
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from nearfit.kube.client import ApiServer
from tests.support.cluster import DEPLOY, container, helm, kubectl, pod
from tests.support.node import HOST, MEMORY, PERCENT, WHOLE, nearfit
from tests.support.scheduler import create_all, kube_scheduler
from tests.support.standin import SOURCE, StandIn
from tests.support.waiting import eventually

pytestmark = pytest.mark.timeout(1500)

PODS, AT_ONCE = int(os.environ.get("CHURN_PODS", "200")), 10
REQUESTS = [
    *[{WHOLE: 1}] * 6,
    *[{WHOLE: 2}] * 3,
    {WHOLE: 4},
    *[{MEMORY: 10}, {MEMORY: 30, PERCENT: 40}, {MEMORY: 60}, {PERCENT: 50}] * 2,
    *[{MEMORY: 20, HOST: 1}] * 2,
]
# Appends to one file have one order, so the containers themselves show who was on a GPU with whom.
SCRIPT = """
say() {{ echo "{name} $NEARFIT_GPU_UUIDS" >> /shared/log; }}
trap 'say; sleep 1; say; exit' TERM
for i in $(seq {beats}); do say; sleep 0.5; done; say
"""


@pytest.fixture(scope="module")
def chart(standin_library, tmp_path_factory):
    """The values only say where the lab's image and driver are."""
    gpus = StandIn(standin_library, tmp_path_factory.mktemp("gpus") / "gpus.txt")
    gpus.path.write_text((SOURCE / "dgx8.txt").read_text())
    image = standin_library.parent / "nearfit.tar"
    subprocess.run(["ctr", "-n", "k8s.io", "images", "import", "--local", image], check=True)
    values = {
        "image": {"repository": "lab.test/nearfit", "tag": "1"},
        "host.driverRoots": [str(standin_library)],
        "extraEnv": [{"name": "NVML_STANDIN_FILE", "value": f"/proc/1/root{gpus.path}"}],
    }
    return [f"--set-json={key}={json.dumps(value)}" for key, value in values.items()]


@pytest.fixture
def lab(cluster, chart):
    helm("install", "nearfit", DEPLOY / "chart", "-n", "nearfit", "--create-namespace", "--wait", *chart)
    cluster.wait_for_allocatable({WHOLE: 8, PERCENT: 800})
    yield cluster
    print(kubectl("logs", "-n", "nearfit", "ds/nearfit", "--tail=30"))
    cluster.delete("--all")
    helm("uninstall", "nearfit", "-n", "nearfit", "--wait")


def plugin():
    [found] = json.loads(kubectl("get", "pods", "-n", "nearfit", "-o", "json"))["items"]
    return found["status"]["containerStatuses"][0]


def kill_the_plugin():
    before = plugin()
    tasks = subprocess.run(["ctr", "-n", "k8s.io", "tasks", "ls"], capture_output=True, text=True, check=True)
    [pid] = [row.split()[1] for row in tasks.stdout.splitlines() if row.split()[0] in before["containerID"]]
    os.kill(int(pid), signal.SIGKILL)
    eventually(lambda: (now := plugin())["restartCount"] > before["restartCount"] and now["ready"], 120)


def restart_the_kubelet():
    subprocess.run(["restart-kubelet"], check=True)
    # The restarted kubelet fails pods, if at all, as it admits them again, and reports that a little later.
    time.sleep(5)


def timed(fault):
    began = time.monotonic()
    fault()
    return began, time.monotonic()


def churn(lab, directory, scheduler):
    """Returns each pod's request, and why each failed admission: during a fault, and at other times."""
    chance, server = random.Random(1), ApiServer.required(os.environ)
    faults = {PODS * n // 6: kill_the_plugin if n % 2 else restart_the_kubelet for n in range(1, 6)}
    requests, failed, outages, deleted = {}, {}, [], set()

    def delete(name, **options):
        deleted.add(name)
        server.send("delete pods", f"/api/v1/namespaces/default/pods/{name}", options)

    with ThreadPoolExecutor(1) as pool:
        while (pods := lab.pods()) or len(requests) < PODS:
            for name, status in (
                (name, found["status"]) for name, found in pods.items() if name not in deleted
            ):
                if status.get("reason"):
                    failed[name] = time.monotonic(), f"{status['reason']}: {status['message']}"
                if status["phase"] in ("Succeeded", "Failed"):
                    delete(name)
                elif status["phase"] == "Running" and int(name[1:]) % 10 < 2:
                    delete(name, gracePeriodSeconds=int(name[1:]) % 10 * 3)
            if len(pods) < AT_ONCE and len(requests) < PODS:
                if len(requests) in faults:
                    outages.append(pool.submit(timed, faults[len(requests)]))
                requests[name := f"p{len(requests)}"] = chance.choice(REQUESTS)
                script = SCRIPT.format(name=name, beats=chance.randint(4, 12))
                main = container(
                    requests[name], script=script, volumeMounts=[{"name": "s", "mountPath": "/shared"}]
                )
                spec = {
                    "volumes": [{"name": "s", "hostPath": {"path": str(directory)}}],
                    "restartPolicy": "Never",
                }
                create_all(
                    [pod(name, main, schedulerName=scheduler, terminationGracePeriodSeconds=3, **spec)]
                )
            time.sleep(0.3)
    spans = [outage.result() for outage in outages]
    during = {name: why for name, (at, why) in failed.items() if any(a <= at <= b + 2 for a, b in spans)}
    return requests, during, {name: why for name, (_, why) in failed.items() if name not in during}


def assert_no_whole_gpu_was_shared(log, requests):
    """Returns the pods that ran."""
    spans, on_gpu = {}, collections.defaultdict(set)
    for at, (name, uuids) in enumerate(map(str.split, log.read_text().splitlines())):
        spans[name] = spans.get(name, [at])[0], at
        for uuid in uuids.split(","):
            on_gpu[uuid].add(name)
    for uuid, names in on_gpu.items():
        for whole in (name for name in names if WHOLE in requests[name]):
            first, last = spans[whole]
            beside = [name for name in names - {whole} if spans[name][0] < last and first < spans[name][1]]
            assert not beside, f"{whole} had {uuid} whole, beside {beside}"
    assert sum(len({WHOLE in requests[name] for name in names}) == 2 for names in on_gpu.values()) >= 4
    return spans.keys()


def run(lab, directory, scheduler):
    requests, during, others = churn(lab, directory, scheduler)
    print(
        f"{scheduler}: of {PODS} pods, {len(during)} failed admission in a fault, and {len(others)} otherwise"
    )
    print(*(f"{name} {requests[name]}: {why}" for name, why in (during | others).items()), sep="\n")
    ran = assert_no_whole_gpu_was_shared(directory / "log", requests)
    assert ran | during.keys() | others.keys() == requests.keys()
    lab.run(pod("all", container({WHOLE: 8}), schedulerName=scheduler))
    assert len(set(lab.env("all")["NEARFIT_GPU_UUIDS"].split(","))) == 8
    return others


def test_with_nearfits_scheduler_no_pod_fails_admission_while_the_node_is_up(lab, start_scheduler, tmp_path):
    with kube_scheduler(tmp_path):
        start_scheduler(listen="127.0.0.1:9481").ready()
        assert run(lab, tmp_path, "nearfit") == {}


def test_with_the_stock_scheduler_few_pods_fail_admission(lab, tmp_path):
    assert len(run(lab, tmp_path, "default-scheduler")) < PODS / 10


def test_manifests_for_nvidias_plugin_and_for_hami_run(lab):
    tolerations = [{"key": WHOLE, "operator": "Exists", "effect": "NoSchedule"}]
    hami = pod("hami", container({WHOLE: 1, "nvidia.com/gpumem": 3000, "nvidia.com/gpucores": 30}))
    converted = nearfit("convert", input=json.dumps(hami))
    assert converted.returncode == 0, converted.stderr
    lab.run(pod("nvidia", container({WHOLE: 1}), restartPolicy="Never", tolerations=tolerations))
    lab.run(json.loads(converted.stdout))
    whole, sliced = lab.env("nvidia"), lab.env("hami")
    assert (sliced["NEARFIT_GPU_MEMORY_BYTES"], sliced["NEARFIT_GPU_PERCENT"]) == (str(3 << 30), "30")
    assert whole["NEARFIT_GPU_UUIDS"] != sliced["NEARFIT_GPU_UUIDS"]
