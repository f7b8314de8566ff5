"""The image and the chart, as an operator uses them. hack/lab/build-image must have run."""

import json
import os
import shutil
import urllib.request
from pathlib import Path

import pytest
import yaml

from nearfit.kube.client import ApiServer, Forbidden
from tests.support.chart import IMAGE, OURS, install, load_images, values_for
from tests.support.cluster import DEPLOY, container, helm, kubectl, pod, refusal
from tests.support.node import GIB, HOST, MEMORY, samples
from tests.support.qrm import BOUND, Caller
from tests.support.ray import install_crds, ray_object
from tests.support.scheduler import create_all, gang, our_pod, pod_group
from tests.support.standin import gpu, uuid
from tests.support.waiting import eventually

pytestmark = pytest.mark.timeout(400)


@pytest.fixture(scope="module", autouse=True)
def image(standin_library):
    load_images(standin_library.parent)


@pytest.fixture
def lab(cluster):
    cluster.standin.describe(gpu(0, extra='name="NVIDIA H100"'), gpu(1, extra='name="NVIDIA H100"'))
    yield cluster
    print(kubectl("get", "pods,events", "--all-namespaces"))
    print(*map(Path.read_text, Path("/var/log/pods").glob("*/nearfit/*")))
    cluster.delete("--all")


def plugin(namespace="nearfit", component=None):
    which = ["-l", f"app.kubernetes.io/component={component}"] if component else []
    [found] = json.loads(kubectl("get", "pods", "-n", namespace, *which, "-o", "json"))["items"]
    return found


def scrape(name, *keys, namespace="nearfit", component=None):
    with urllib.request.urlopen(
        f"http://{plugin(namespace, component)['status']['podIP']}:9480/metrics"
    ) as response:
        return samples(response.read().decode(), name, *keys)


def inside(*command):
    return kubectl("exec", *OURS, "ds/nearfit", "--", *command)


def labels():
    found = json.loads(kubectl("get", "node/lab", "-o", "json"))["metadata"]["labels"]
    return {key.removeprefix("nearfit.io/"): value for key, value in found.items() if "nearfit" in key}


def example(name):
    """With the lab's image, and within its memory."""
    text = (DEPLOY / "examples" / name).read_text().replace("busybox:1", "lab.test/busybox:1")
    found = yaml.safe_load(text)
    found["spec"]["containers"][0]["resources"]["limits"] |= {HOST: 1, "memory": "1Gi"}
    found["spec"]["terminationGracePeriodSeconds"] = 1
    return found


def assert_confined_to_its_own_labels(directory):
    config = yaml.safe_load(Path(os.environ["KUBECONFIG"]).read_text())
    config["users"][0]["user"] = {
        "token": inside("cat", "/var/run/secrets/kubernetes.io/serviceaccount/token")
    }
    (directory / "its-kubeconfig").write_text(json.dumps(config))
    kubectl("create", "-f", "-", stdin='{"apiVersion": "v1", "kind": "Node", "metadata": {"name": "other"}}')
    server = ApiServer(directory / "its-kubeconfig")

    def patch(node, body):
        try:
            server.send("patch nodes", f"/api/v1/nodes/{node}", body)
        except Forbidden as error:
            return str(error)
        return ""

    assert patch("lab", {"metadata": {"labels": {"nearfit.io/gpu-count": "2"}}}) == ""
    assert "403" in patch("other", {"metadata": {"labels": {"nearfit.io/gpu-count": "2"}}})
    for body in (
        {"metadata": {"labels": {"role": "admin"}}},
        {"metadata": {"labels": {"kubernetes.io/os": None}}},
        {"metadata": {"annotations": {"a": "b"}}},
        {"spec": {"unschedulable": True}},
    ):
        assert "403" in patch("lab", body)
    assert "Forbidden" in refusal("--kubeconfig", directory / "its-kubeconfig", "get", "secrets")
    kubectl("delete", "node/other")


def assert_the_hold_on_gpu_1_lasts_until_it_is_cleared(name):
    """For the pod that replaces the one that heard the Xid. The DaemonSet is named as its namespace is."""
    eventually(lambda: "1/1" in kubectl("get", "pods", "-n", name), 60)
    assert scrape("gpu_healthy", "gpu", namespace=name) == {"0": 1, "1": 0}
    said = kubectl("exec", "-n", name, f"ds/{name}", "--", "nearfit", "clear-hold", "1")
    assert said.startswith("Cleared the hold on GPU-00000001-") and "for Xid 79." in said
    eventually(lambda: scrape("gpu_healthy", "gpu", namespace=name) == {"0": 1, "1": 1})


def test_it_is_installed_scraped_upgraded_under_a_pod_and_removed(lab, tmp_path):
    values = values_for(lab.standin)
    install(values)

    lab.wait_for_allocatable({MEMORY: 158})
    assert labels() == {"gpu-model": "NVIDIA-H100", "gpu-memory-gib": "79", "gpu-count": "2"}
    assert {check["result"] for check in json.loads(inside("nearfit", "doctor", "-o", "json"))["checks"]} == {
        "ok"
    }
    assert_confined_to_its_own_labels(tmp_path)
    assert "Write 16, with no unit" in refusal(
        "create", "-f", "-", stdin=json.dumps(pod("a", container({MEMORY: "16Gi"})))
    )
    lab.run(example("slice.yaml"), example("two-gpus.yaml"))
    assert lab.env("slice")["NEARFIT_GPU_MEMORY_BYTES"] == str(19 * GIB)
    index = [uuid(0), uuid(1)].index(lab.env("slice")["NEARFIT_GPU_UUIDS"])
    assert kubectl("exec", "slice", "--", "sh", "-c", "echo /dev/nvidia[0-9]*") == f"/dev/nvidia{index}\n"
    eventually(lambda: "Allocated 19 GiB and 25% of GPU" in kubectl("describe", "pod/slice"))
    before, grants = lab.processes(), json.loads(inside("nearfit", "status", "-o", "json"))["pins"]
    lab.standin.also(f"proc gpu={index} pid={before['slice', 'main']} mem=3G")
    used = {"slice": 3 * GIB, "two-gpus": 0}
    eventually(
        lambda: (
            {pod: size for (pod, _), size in scrape("container_gpu_memory_used_bytes", "pod", "gpu").items()}
            == used
        )
    )
    assert all(
        json.loads(line)["level"] == "info" for line in kubectl("logs", *OURS, "ds/nearfit").splitlines()
    )

    install(values | {"image.tag": "2", "config.placement-timeout": "3s"})

    assert plugin()["spec"]["containers"][0]["image"] == f"{IMAGE}:2"
    assert json.loads(inside("nearfit", "status", "-o", "json"))["pins"] == grants
    assert "default/slice/main" in inside("nearfit", "top", "--once")
    lab.wait_for_allocatable({MEMORY: 158})
    lab.run(pod("after", container({MEMORY: 10})))
    lab.create(pod("too-big", container({MEMORY: 45})))
    eventually(lambda: "too-big" not in lab.pods(), 40)
    told = kubectl("get", "events", "--field-selector=involvedObject.name=too-big")
    assert "WaitingForGrant" in told and "PlacementTimeout" in told
    lab.standin.also("xid gpu=1 code=79")
    eventually(lambda: "is unhealthy: it raised Xid 79" in kubectl("describe", "node/lab"))
    assert plugin()["status"]["containerStatuses"][0]["restartCount"] == 0
    kubectl("label", "node/lab", "nearfit.io/paused=true")
    eventually(lambda: not kubectl("get", "pods", *OURS, "-o", "name"))
    kubectl("label", "node/lab", "nearfit.io/paused-")
    assert_the_hold_on_gpu_1_lasts_until_it_is_cleared("nearfit")
    lab.delete("after", "two-gpus")
    specs = {"k8s.device-plugin.nvidia.com-gpu.json", f"nearfit-pod-{lab.uid('slice')}.json"}
    eventually(lambda: set(os.listdir("/run/cdi")) == specs, 40)

    helm("uninstall", "nearfit", *OURS, "--wait", "--timeout=100s")

    kinds = "all,serviceaccounts,clusterroles,clusterrolebindings"
    kinds += ",validatingadmissionpolicies,validatingadmissionpolicybindings"
    eventually(lambda: "nearfit" not in kubectl("get", kinds, *OURS, "-o", "name"), 40)
    assert labels() == {} and "nearfit.io/books" not in kubectl("get", "node/lab", "-o", "json")
    assert not list(Path("/var/lib/kubelet/device-plugins").glob("nearfit*"))
    assert lab.processes() == {("slice", "main"): before["slice", "main"]}
    lab.wait_for_allocatable({MEMORY: 0})
    shutil.rmtree("/run/cdi")


def test_the_charts_scheduler_places_a_pod_and_its_standby_takes_over(lab):
    install(
        {
            "image": {"repository": IMAGE, "tag": "1"},
            "config": {"gpu-backend": "simulated", "simulated-gpus": "16Gi,16Gi"},
            "host.stateDir": str(lab.directory / "state"),
            "scheduler": {
                "enabled": True,
                "kubeSchedulerImage": "lab.test/kube-scheduler:1",
                "planners": 1,
                "podGroupCrd": True,
            },
            "rayExporter.enabled": True,
        }
    )

    def leader():
        return kubectl("get", "lease/nearfit", *OURS, "-o=jsonpath={.spec.holderIdentity}").partition("_")[0]

    try:
        lab.wait_for_allocatable({MEMORY: 30})
        lab.run(our_pod("first", {MEMORY: 9}), our_pod("second", {MEMORY: 10}))
        lab.create(our_pod("third", {MEMORY: 9}))
        assert "9 GiB" in lab.unbound_message("third")
        first = leader()
        assert "fits 0 of 1" in kubectl(
            "exec", *OURS, first, "-c", "nearfit", "--", "nearfit", "explain", "third"
        )
        kubectl("delete", "pod", *OURS, first)
        lab.delete("first")
        lab.wait_until_running("third")
        assert leader() != first
        kubectl("create", "priorityclass", "urgent", "--value=9")
        lab.run(our_pod("urgent", {MEMORY: 9}, priorityClassName="urgent"))
        create_all([pod_group("pair", 2), *gang("pair", 2, {MEMORY: 2})])
        lab.wait_until_running("pair-0", "pair-1")
        eventually(lambda: "Running" in kubectl("get", "podgroups"))
        eventually(lambda: "GangScheduled" in kubectl("describe", "podgroups"))
        assert "Nothing waits" in kubectl("exec", *OURS, leader(), "-c", "nearfit", "--", "nearfit", "queue")
        assert "nearfit-planner-" in kubectl("get", "leases", *OURS)
        install_crds()
        create_all([ray_object("RayJob", "job")])
        eventually(lambda: scrape("kuberay_job_info", "name", component="ray-exporter") == {"job": 1})
        logs = kubectl(
            "logs", *OURS, "-l", "app.kubernetes.io/component=scheduler", "--all-containers", "--tail=-1"
        )
        assert "forbidden" not in logs and "HTTP 403" not in logs
    finally:
        lab.delete("--all")
        helm("uninstall", "nearfit", *OURS, "--wait", "--no-hooks", "--cascade=foreground")


def test_with_qrm_the_stock_kubelets_watcher_finds_it_and_the_chart_passes_on_its_files(lab, short_dir):
    knobs = {"shares": {"control_knob_info": {"control_knob_value": "7", "oci_property_name": "CpuShares"}}}
    state = Path(shutil.copy(DEPLOY.parent / "tests/fixtures/katalyst-0.5.34.json", short_dir))
    values = {"image": {"repository": IMAGE, "tag": "1"}, "config.apis": ["qrm"], "qrmKnobs": knobs}
    install(
        values | {"host.katalystState": str(state), "host.stateDir": str(short_dir / "state")},
        "--wait=hookOnly",
    )
    try:
        eventually(
            lambda: (
                "A stock kubelet has no QRM"
                in "".join(map(Path.read_text, Path("/var/log/pods").glob("*/nearfit/*")))
            ),
            60,
        )
        caller = Caller(Path("/var/lib/kubelet/plugins_registry")).discover()
        assert caller.admit("new", 1, BOUND) == ("0", 1)
        assert caller.reconcile()["train/main"] == ("2,10", 14)
        assert caller.listing()["new/main"].resource_allocation["shares"].allocation_result == "7"
    finally:
        helm("uninstall", "nearfit", *OURS, "--wait", "--no-hooks")


def test_the_plain_manifest_runs_the_exporter_with_no_privilege_and_no_token(lab, standin_library):
    objects = list(yaml.safe_load_all((DEPLOY / "manifests/exporter.yaml").read_text()))
    spec = objects[-1]["spec"]["template"]["spec"]
    [main] = spec["containers"]
    main["image"] = f"{IMAGE}:1"
    # In place of NVIDIA's runtime.
    for name, path in {"library": standin_library, "gpus": lab.standin.path.parent}.items():
        spec["volumes"].append({"name": name, "hostPath": {"path": str(path)}})
        main["volumeMounts"].append({"name": name, "mountPath": str(path), "readOnly": True})
    main["env"] += [{"name": name, "value": value} for name, value in lab.standin.env.items()]
    kubectl("create", "-f", "-", stdin=yaml.safe_dump_all(objects))
    ours = {"namespace": "nearfit-exporter"}
    try:
        lab.run(pod("other-user", container({}), securityContext={"runAsUser": 1234}))
        kubectl("rollout", "status", "-n", "nearfit-exporter", "ds/nearfit-exporter", "--timeout=60s")
        lab.standin.also(f"proc gpu=1 pid={lab.processes()['other-user', 'main']} mem=2G")

        eventually(
            lambda: (
                scrape("container_gpu_memory_used_bytes", "pod", "container", **ours)
                == {("other-user", "main"): 2 * GIB}
            )
        )
        assert scrape("source_up", "source", **ours) == dict.fromkeys(
            ("gpus", "cgroups", "logs", "pod_resources"), 1
        )
        script = "nearfit doctor --exporter && grep CapEff /proc/self/status && ! ls /var/run/secrets"
        said = kubectl("exec", "-n", "nearfit-exporter", "ds/nearfit-exporter", "--", "sh", "-c", script)
        assert "0 faults, 0 warnings" in said and "CapEff:\t0000000000000000" in said

        lab.standin.also("xid gpu=1 code=79")
        eventually(lambda: scrape("gpu_healthy", "gpu", **ours) == {"0": 1, "1": 0})
        kubectl("delete", "pods", "--all", "-n", "nearfit-exporter")
        assert_the_hold_on_gpu_1_lasts_until_it_is_cleared("nearfit-exporter")
    finally:
        kubectl("delete", "-n", "nearfit-exporter", "ds/nearfit-exporter")
