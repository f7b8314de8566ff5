"""A real Prometheus scrapes real pods, and answers every query that we ship."""

import json
import re
import subprocess
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
import yaml
from pytest import approx

from tests.support.cluster import container, pod
from tests.support.node import GIB, HOST, MEMORY, PERCENT
from tests.support.ray import install_crds, pod_labels, ray_object
from tests.support.scheduler import create_all
from tests.support.standin import gpu, uuid
from tests.support.waiting import eventually

pytestmark = pytest.mark.timeout(300)

ROOT = Path(__file__).parents[2]
RULES = ROOT / "deploy/chart/files/rules.yaml"
# Inside the lab's own network namespace.
ADDRESS = "127.0.0.1:19090"
VARIABLES = {
    "$instance": ".*",
    "$namespace": ".*",
    "$kind": "RayJob",
    "$__rate_interval": "15s",
    "$__range": "6h",
}
TELLING = ("label_team", "name", "pod", "gpu", "numa", "namespace")

# Each pod's team, limits, GPU, GiB in use and percent busy.
PODS = {
    "busy": ("vision", {MEMORY: 20, PERCENT: 50, HOST: 1}, 0, 10, 40),
    "hog": ("vision", {MEMORY: 5, PERCENT: 10}, 0, 8, 10),
    "idle": ("speech", {MEMORY: 79}, 1, 0, 0),
    "stray": ("speech", {}, 1, 1, 20),
}


def shipped_queries():
    queries = {}
    for panel in json.loads((ROOT / "deploy/chart/files/dashboard.json").read_text())["panels"]:
        for target in panel.get("targets", []):
            title = panel["title"] + ("" if target["refId"] == "A" else ", allocated")
            queries[title] = re.sub(r"\$\w+", lambda found: VARIABLES[found[0]], target["expr"])
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        blocks = re.findall(r"```promql\n(.*?)\n(.*?)```", page.read_text(), re.DOTALL)
        mapped = re.findall(r"^\| `(\w*v?gpu_\w+)` \| `(.*nearfit_.*)` \|$", page.read_text(), re.MULTILINE)
        queries |= dict(blocks + mapped)
    for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]:
        queries[rule["alert"]] = rule["expr"]
    return queries


class Between:
    def __init__(self, low, high):
        self.low, self.high = low, high

    def __eq__(self, value):
        return self.low <= value <= self.high

    __hash__ = None


def expected_answers(hours, ruled, host_bytes):
    """GPU 0 draws 300 W, and GPU 1 draws 100 W. The recording rules have run for `ruled` hours."""

    def about(value):
        return approx(value, rel=0.2)

    used = {"busy": 10 * GIB, "hog": 8 * GIB, "idle": 0, "stray": GIB}
    booked = {"0": 25 * GIB, "1": 79 * GIB}
    busy = {"busy": 0.4, "hog": 0.1, "idle": 0, "stray": 0.2}
    return {
        "GPUs": {"": 2},
        "Unhealthy GPUs": {"": 0},
        "GPU memory allocated": {"": approx(104 / 158)},
        "GPU memory used": {"": approx(19 / 160)},
        "GPUs busy": {"": approx(0.35)},
        "Containers over their slice": {"": 1},
        "GPU memory by container": used,
        "Busy time by container": {name: about(ratio) for name, ratio in busy.items()},
        "Memory used of allocated": {"busy": 0.5, "hog": 1.6, "idle": 0},
        "Use without an allocation": {"stray": GIB},
        "GPU-hours allocated": {"default": about(1.6 * hours)},
        "GPU-hours busy": {"default": about(0.7 * hours)},
        "Energy": {"default": about(0.4 * hours)},
        "GPUs allocated but idle": {"busy": approx(0.1, abs=0.04), "idle": about(1)},
        "Memory": {"0": 18 * GIB, "1": GIB},
        "Memory, allocated": booked,
        "Compute": {"0": 0.5, "1": 0.2},
        "Compute, allocated": {"0": 0.6, "1": 0},
        "Power": {"0": 300, "1": 100},
        "Temperature": {"0": 35, "1": 35},
        "NUMA memory allocated": {"0": approx(GIB / host_bytes)},
        "Pods' pages by NUMA node": dict.fromkeys(PODS, Between(4096, 64 << 20)),
        "Sample age": dict.fromkeys("01", Between(0, 4)),
        "Pods waiting": {"": 0},
        "Ray: GPUs held": {"train": approx(0.6)},
        "Ray: GPU memory used": {"train": 18 * GIB},
        "Ray: GPUs busy": {"train": approx(0.5, rel=0.3)},
        "Ray: GPU-hours allocated": {"train": Between(0.5 * hours, 0.6 * (hours + 60 / 3600))},
        "Ray: GPU-hours busy": {"train": about(0.5 * ruled)},
        "Ray: energy": {"train": about(0.3 * ruled)},
        "Ray: least efficient": {"train": about(0.5 / 0.6)},
        "Ray: waited for GPUs": {"train": Between(0, 10)},
        "# The busy GPU-seconds of each job": {"train": about(0.5 * ruled * 3600)},
        "# GPU-hours that Ray held in each namespace in the last 30 days": {"default": about(0.6 * hours)},
        "# Cost per team in the last day, at 2.50 for a GPU-hour": {
            "vision": about(0.6 * hours * 2.5),
            "speech": about(hours * 2.5),
        },
        "# kWh per team in the last day": {"vision": about(0.3 * hours), "speech": about(0.1 * hours)},
        "# GPU-hours that each pod was allocated in the last hour, if it used under 5% of them": {
            "idle": about(hours)
        },
        "# The part of each namespace's allocation that it used in the last hour": {
            "default": about(0.7 / 1.6)
        },
        "# Bytes by which containers are over their slices": {"hog": 3 * GIB},
        "# GPU memory used without an allocation": {"stray": GIB},
        "physical_gpu_device_total_memory_in_bytes": {"0": 80 * GIB, "1": 80 * GIB},
        "physical_gpu_device_memory_usage_in_bytes": {"0": 18.5 * GIB, "1": 1.5 * GIB},
        "physical_gpu_device_core_utilization_rate": {"0": 0.5, "1": 0.2},
        "node_vgpu_total_memory_in_bytes": {"": 158 * GIB},
        "node_vgpu_assigned_memory_in_bytes": {"": 104 * GIB},
        "vgpu_device_total_memory_in_bytes": {"0": 79 * GIB, "1": 79 * GIB},
        "vgpu_device_assigned_memory_in_bytes": booked,
        "container_vgpu_device_memory_limit_in_bytes": {"busy": 20 * GIB, "hog": 5 * GIB, "idle": 79 * GIB},
        "container_vgpu_device_memory_usage_in_bytes": used,
        "container_vgpu_device_utilization_rate": busy,
        "NearfitGpuMemoryOverrun": {"hog": 1},
        "NearfitIdleBooking": {"idle": 0},
        "NearfitGpuUnhealthy": {},
        "NearfitGpuMissing": {},
        "NearfitStaleSamples": {},
        "NearfitMemoryOffItsNode": {},
        "NearfitAttributionBlind": {},
        "NearfitNoKubelet": {},
        "NearfitCheckpointFailing": {},
    }


def ask(query):
    url = f"http://{ADDRESS}/api/v1/query?{urllib.parse.urlencode({'query': query})}"
    with urllib.request.urlopen(url) as response:
        results = json.load(response)["data"]["result"]
    found = {
        next((r["metric"][k] for k in TELLING if k in r["metric"]), ""): float(r["value"][1]) for r in results
    }
    assert len(found) == len(results)
    return found


def promtool(*args, stdin=None):
    result = subprocess.run(["promtool", *args], input=stdin, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_rules_pass_their_unit_tests():
    tests = ROOT / "tests/fixtures/rules-test.yaml"
    promtool("test", "rules", tests)
    assert set(re.findall(r"Nearfit\w+", tests.read_text())) == set(
        re.findall(r"Nearfit\w+", RULES.read_text())
    )


def test_every_shipped_query_returns_what_the_pods_did(cluster, start_ray_exporter, tmp_path):
    install_crds()
    create_all(
        [ray_object("RayJob", "train"), ray_object("RayCluster", "train-1", made_by=("RayJob", "train"))]
    )
    ray = start_ray_exporter().ready()
    cluster.standin.describe(gpu(0, extra="watts=300"), gpu(1, extra="watts=100"))
    node = cluster.start_node(pod_labels="team", dcgm_names="true", overrun_grace="1s")
    cluster.wait_for_allocatable({MEMORY: 158})
    cluster.run(
        *(
            pod(
                name,
                container(limits),
                labels={"team": team} | (pod_labels("train-1") if team == "vision" else {}),
                annotations={"nearfit.io/gpu-uuid": uuid(index)},
            )
            for name, (team, limits, index, _, _) in PODS.items()
        )
    )
    pids = cluster.processes()
    work = [
        f"proc gpu={i} pid={pids[n, 'main']} mem={gib}G sm={sm}"
        for n, (_, _, i, gib, sm) in PODS.items()
        if gib
    ]
    cluster.standin.also(*work, "xid gpu=0 code=13", "fail call=nvmlDeviceGetPcieReplayCounter gpu=1 code=3")
    eventually(lambda: node.series("container_gpu_memory_overrun", "pod").get("hog") == 1)
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(RULES)],
        "scrape_configs": [
            {"job_name": "nearfit", "static_configs": [{"targets": [node.url()[7:], ray.url()[7:]]}]}
        ],
    }
    (tmp_path / "prometheus.yaml").write_text(json.dumps(config))
    flags = ["--config.file=prometheus.yaml", "--storage.tsdb.path=data", f"--web.listen-address={ADDRESS}"]

    with subprocess.Popen(["prometheus", *flags], cwd=tmp_path, stderr=subprocess.DEVNULL) as server:
        try:
            eventually(lambda: ask("max(sum_over_time(up[1h]))").get("", 0) >= 20, 90)
            answers = {title: ask(query) for title, query in shipped_queries().items()}
            hours = ask("max(count_over_time(up[1h]))")[""] / 3600
            ruled = (ask("count_over_time(nearfit_ray:gpu_busy_seconds:total[1h])")["train-1"] - 1) / 3600
            dcgm = ask('DCGM_FI_DEV_GPU_UTIL{gpu=~"0"}')
            cluster.delete("idle", "busy", "hog")
            eventually(lambda: not ask("nearfit_ray:gpu_busy_seconds:irate"))
            kept = ask(shipped_queries()["# The busy GPU-seconds of each job"])
            eventually(lambda: "idle" not in ask("nearfit_container_gpu_memory_used_bytes"))
            afterwards = ask(shipped_queries()["# Cost per team in the last day, at 2.50 for a GPU-hour"])
        finally:
            server.terminate()

    # The hog's idle part is 0.1 less 0.1, which rounding may leave just above 0.
    assert answers["GPUs allocated but idle"].pop("hog", 0) < 0.02
    assert answers == expected_answers(hours, ruled, node.status()["numa"][0]["allocatable_bytes"])
    assert dcgm == {"0": 50}
    assert afterwards["speech"] >= 0.9 * hours * 2.5
    assert kept["train"] >= answers["# The busy GPU-seconds of each job"]["train"]
    promtool("check", "metrics", stdin=ray.get("/metrics"))
    ours = "".join(line for line in node.get("/metrics").splitlines(keepends=True) if "DCGM_" not in line)
    promtool("check", "metrics", stdin=ours)
