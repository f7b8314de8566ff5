"""What the chart renders, and what its admission policy does on the real API server."""

import itertools
import json
import re
import subprocess

import pytest
import yaml

from nearfit import __version__
from nearfit.config.node import OPTIONS, load_settings
from nearfit.config.scheduler import OPTIONS as SCHEDULER
from nearfit.model.request import ContainerRequest, InvalidRequest
from tests.support.cluster import DEPLOY, container, helm, kubectl, pod, refusal
from tests.support.node import COUNT, GIB, HOST, MEMORY, PERCENT, WHOLE, nearfit
from tests.support.waiting import eventually

CHART = DEPLOY / "chart"


def render_all(values, release="nearfit"):
    pairs = (f"--set-json={key}={json.dumps(value)}" for key, value in values.items())
    text = helm("template", release, CHART, "--kube-version=1.34.0", "--no-hooks", *pairs)
    return list(yaml.safe_load_all(text))


def render(values):
    return {found["kind"]: found for found in render_all(values)}


def daemon_sets(values, release="nearfit"):
    return {
        found["metadata"]["name"]: found
        for found in render_all(values, release)
        if found["kind"] == "DaemonSet"
    }


def settings_of(daemon_set):
    [main] = daemon_set["spec"]["template"]["spec"]["containers"]
    return load_settings({}, {found["name"]: found.get("value", "") for found in main["env"]})


def test_the_versions_and_the_plain_manifests_are_current(tmp_path):
    helm("lint", "--kube-version=1.34.0", "--strict", CHART)
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == __version__
    subprocess.run([DEPLOY.parent / "hack/manifests", tmp_path], check=True)
    for name in ("node.yaml", "exporter.yaml"):
        assert (DEPLOY / "manifests" / name).read_text() == (tmp_path / name).read_text(), "make manifests"


def test_the_node_sees_the_hosts_cgroups_where_the_drivers_cap_needs_them():
    spec = render({"host.cgroupRoot": "/elsewhere"})["DaemonSet"]["spec"]["template"]["spec"]
    [main] = spec["containers"]
    assert {"name": "cgroups", "hostPath": {"path": "/elsewhere", "type": "Directory"}} in spec["volumes"]
    assert {"name": "cgroups", "mountPath": "/sys/fs/cgroup", "readOnly": False} in main["volumeMounts"]
    assert {"name": "NEARFIT_CGROUP_ROOT", "value": "/sys/fs/cgroup"} in main["env"]


def test_every_setting_can_be_given_and_means_what_it_does_in_a_file():
    config = {
        "whole-gpus": [0, 1],
        "reserved-memory": {"0": "4Gi", "1": 2 * GIB},
        "driver-limits": False,
        "mps-pipe-dir": "/run/$(mps)",
        "log-format": None,
    }
    [main] = render({"config": config})["DaemonSet"]["spec"]["template"]["spec"]["containers"]
    env = {found["name"]: found.get("value", "") for found in main["env"]}

    settings = load_settings({}, env)

    assert (settings.whole_gpus.entries, settings.reserved_memory.by_node) == (
        {"0", "1"},
        {0: 4 * GIB, 1: 2 * GIB},
    )
    assert (settings.driver_limits, settings.log_format) == (False, "text")
    assert env["NEARFIT_MPS_PIPE_DIR"] == "/run/$$(mps)"
    assert "/run/$(mps)" in {mount["mountPath"] for mount in main["volumeMounts"]}
    allowed = json.loads((CHART / "values.schema.json").read_text())["properties"]["config"]["properties"]
    # The chart sets the standby and the paths inside the container. These three are paths on the host.
    assert allowed.keys() == {"mps-pipe-dir", "mps-shm-dir", "driver-dir"} | {
        key
        for key in OPTIONS
        if not re.search("-(dirs?|roots?|address|knobs|state)$|standby|daemon-set", key)
    }


@pytest.mark.parametrize(
    "values",
    [
        {"config.whole-gpu": "all"},
        {"mode": "plugin"},
        {"podMonitor.enable": True},
        {"openshift.scc": "*"},
        {"nodeConfigs.a.whole-gpu": "all"},
        {"maxSurge": "101%"},
    ],
)
def test_a_misspelt_value_is_refused_by_name(values):
    with pytest.raises(AssertionError, match=next(iter(values)).rpartition(".")[2]):
        render(values)


@pytest.mark.parametrize(
    ("values", "resources"),
    [
        ({}, "pods events resourceslices nodes nodes/status"),
        (
            {"config": {"placement-timeout": "10m", "node-labels": False, "publish-books": False}},
            "pods events resourceslices nodes nodes/status pods/eviction",
        ),
        ({"config.node-status": False}, "pods events resourceslices nodes"),
        ({"config.evict-overruns": "Yes"}, "pods events resourceslices nodes nodes/status pods/eviction"),
        (
            {"config.evict-overruns": "false", "config.placement-timeout": 0},
            "pods events resourceslices nodes nodes/status",
        ),
        ({"config.apis": ["qrm"]}, "pods events nodes"),
        ({"config.api-server": "none"}, ""),
        ({"mode": "exporter"}, ""),
        ({"mode": "exporter", "config.pod-labels": ["team"]}, "pods"),
    ],
)
def test_it_has_only_the_rights_that_its_settings_need(values, resources):
    found = render(values)
    rules = found.get("ClusterRole", {}).get("rules", [])
    assert [name for rule in rules for name in rule["resources"]] == resources.split()
    assert found["DaemonSet"]["spec"]["template"]["spec"]["automountServiceAccountToken"] == bool(resources)


def test_an_entry_of_node_configs_replaces_whole_settings_and_gets_its_own_mounts():
    config = {
        "reserved-memory": {"0": "4Gi"},
        "driver-limits": True,
        "dcgm-names": True,
        "quiet-period": "9s",
    }
    entry = {"reserved-memory": {"1": "2Gi"}, "driver-limits": False, "quiet-period": "", "apis": ["qrm"]}

    found = daemon_sets({"config": config, "nodeConfigs": {"a": entry, "same": {}, "removed": None}})

    assert found.keys() == {"nearfit", "nearfit-config-a", "nearfit-config-same"}
    base, changed = settings_of(found["nearfit"]), settings_of(found["nearfit-config-a"])
    assert settings_of(found["nearfit-config-same"]) == base
    assert (base.reserved_memory.by_node, base.driver_limits, base.quiet_period) == ({0: 4 * GIB}, True, 9)
    assert (changed.reserved_memory.by_node, changed.driver_limits) == ({1: 2 * GIB}, False)
    assert (changed.quiet_period, changed.dcgm_names) == (60, True)
    assert [name for name, daemon_set in found.items() if "/host/qrm" in str(daemon_set)] == [
        "nearfit-config-a"
    ]


@pytest.mark.parametrize("mode", ["node", "exporter"])
def test_each_daemon_set_selects_only_its_own_pods_and_the_pod_monitor_selects_all(mode):
    values = {"mode": mode, "nodeConfigs": {"4090": {}, "true": {}, "x" * 63: {}}, "podMonitor.enabled": True}
    found = daemon_sets(values, "r" * 53)
    pods = {name: daemon_set["spec"]["template"]["metadata"]["labels"] for name, daemon_set in found.items()}

    assert len(found) == 4 and dry_run(*found.values()) == ""
    for name, daemon_set in found.items():
        selector = daemon_set["spec"]["selector"]["matchLabels"]
        assert [owner for owner, labels in pods.items() if selector.items() <= labels.items()] == [name]
    [monitor] = [found["spec"] for found in render_all(values, "r" * 53) if found["kind"] == "PodMonitor"]
    [rule] = [
        r for r in monitor["podMetricsEndpoints"][0]["relabelings"] if r.get("targetLabel") == "component"
    ]
    for labels in pods.values():
        assert monitor["selector"]["matchLabels"].items() <= labels.items()
        assert re.fullmatch(rule["regex"], labels["app.kubernetes.io/component"])[1] == mode


def test_the_rights_and_the_node_policy_cover_every_entry_and_only_its_pods_get_a_token():
    objects = render_all(
        {"config.api-server": "none", "nodeConfigs.a": {"api-server": "auto", "evict-overruns": True}}
    )

    [role] = [found for found in objects if found["kind"] == "ClusterRole"]
    assert "pods/eviction" in str(role["rules"])
    assert "nearfit-node-writes" in {found["metadata"]["name"] for found in objects}
    assert {
        found["metadata"]["name"]: found["spec"]["template"]["spec"]["automountServiceAccountToken"]
        for found in objects
        if found["kind"] == "DaemonSet"
    } == {"nearfit": False, "nearfit-config-a": True}


@pytest.mark.parametrize("name", ["A100", "a_b", "-a", "x" * 64])
def test_an_entry_whose_name_cannot_be_a_label_and_a_daemon_sets_name_is_refused(name):
    with pytest.raises(AssertionError, match=name):
        render({"nodeConfigs": {name: {}}})


@pytest.mark.parametrize(
    ("values", "surge"),
    [
        ({"maxSurge": 2}, 2),
        ({"maxSurge": "10%"}, "10%"),
        ({}, 0),
        ({"maxSurge": "0%"}, 0),
        ({"maxSurge": None, "nodeConfigs": None}, 0),
        ({"maxSurge": 2, "hostNetwork": True}, 0),
        ({"maxSurge": 2, "mode": "exporter"}, 0),
    ],
)
def test_the_pods_stand_by_exactly_when_the_daemon_set_surges(values, surge):
    found = render(values | {"maxUnavailable": 3})

    strategy = found["DaemonSet"]["spec"]["updateStrategy"]["rollingUpdate"]
    assert strategy == {"maxSurge": surge, "maxUnavailable": 0 if surge else 3}
    settings = settings_of(found["DaemonSet"])
    assert (settings.standby, settings.daemon_set) == (
        (True, ("default", "nearfit")) if surge else (False, None)
    )
    assert ("Role" in found) == bool(surge)
    assert bool(found["DaemonSet"]["spec"]["minReadySeconds"]) != bool(surge), "a surge can stall on it"
    assert dry_run(*found.values()) == ""


def test_on_openshift_only_the_daemonset_may_use_the_scc_and_other_pods_name_no_user():
    values = ["openshift.scc=privileged", "config.api-server=none", "rayExporter.enabled=true"]
    values += ["scheduler.enabled=true", "scheduler.kubeSchedulerImage=a"]
    text = helm("template", "scc", CHART, "--kube-version=1.34.0", *(f"--set={value}" for value in values))
    assert re.findall("runAsUser: .*", text) == ["runAsUser: 0"]
    assert "securitycontextconstraints" not in str(render({}))
    rbac = [found for found in yaml.safe_load_all(text) if found["metadata"]["name"].endswith("-scc")]
    [account] = rbac[1]["subjects"]

    def may_use(name, user):
        attributes = {
            "group": "security.openshift.io",
            "resource": "securitycontextconstraints",
            "verb": "use",
        }
        spec = {
            "user": f"system:serviceaccount:default:{user}",
            "resourceAttributes": attributes | {"name": name, "namespace": "default"},
        }
        review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview", "spec": spec}
        return json.loads(kubectl("create", "-f", "-", "-o", "json", stdin=json.dumps(review)))["status"][
            "allowed"
        ]

    [daemon_set] = [found for found in yaml.safe_load_all(text) if found["kind"] == "DaemonSet"]
    assert daemon_set["spec"]["template"]["spec"]["serviceAccountName"] == account["name"]
    kubectl("create", "-f", "-", stdin=yaml.safe_dump_all(rbac))
    try:
        eventually(lambda: may_use("privileged", account["name"]))
        assert not may_use("anyuid", account["name"]) and not may_use("privileged", "default")
    finally:
        kubectl("delete", "-f", "-", stdin=yaml.safe_dump_all(rbac))


def test_only_the_device_plugin_is_refused_on_a_cluster_below_the_supported_range():
    with pytest.raises(AssertionError, match=r"supports Kubernetes 1\.31 to"):
        helm("template", CHART, "--kube-version=1.30.14")
    for options in (["--kube-version=1.31.0-gke.1"], ["--kube-version=1.30.14", "--set=mode=exporter"]):
        assert "kind: DaemonSet" in helm("template", CHART, *options)


def test_ordinary_variants_of_values_render():
    term = {"matchExpressions": [{"key": "gpu", "operator": "Exists"}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term, term]}}
    config = {"ignored-xids": [], "whole-gpus": [], "mps-pipe-dir": "/mps", "mps-shm-dir": "/mps"}
    found = render(
        {
            "image.tag": 20261225,
            "podLabels": None,
            "config": config,
            "affinity.nodeAffinity": required,
            "priorityQuota": True,
        }
    )

    spec = found["DaemonSet"]["spec"]["template"]["spec"]
    assert spec["containers"][0]["image"] == "nearfit:20261225"
    for name in ("NEARFIT_IGNORED_XIDS", "NEARFIT_WHOLE_GPUS"):
        assert {"name": name, "value": "none"} in spec["containers"][0]["env"]
    [terms] = spec["affinity"]["nodeAffinity"].values()
    assert [[e["key"] for e in t["matchExpressions"]] for t in terms["nodeSelectorTerms"]] == [
        ["gpu", "nearfit.io/paused"]
    ] * 2
    assert dry_run(*found.values()) == ""
    bare = render({"image.tag": None, "config": None, "affinity": None})["DaemonSet"]["spec"]["template"][
        "spec"
    ]
    assert bare["containers"][0]["image"] == f"nearfit:{__version__}"


def test_the_manual_gives_a_reason_for_every_right_and_mount():
    manual = (DEPLOY.parent / "docs/rbac.md").read_text()
    for mode in ("node", "exporter"):
        found = render(
            {
                "mode": mode,
                "config.evict-overruns": True,
                "config.pod-labels": "a",
                "config.apis": "device-plugin,qrm",
            }
        )
        volumes = found["DaemonSet"]["spec"]["template"]["spec"]["volumes"]
        names = [volume["hostPath"]["path"] for volume in volumes if "hostPath" in volume]
        names += [name for rule in found["ClusterRole"]["rules"] for name in rule["resources"]]
        assert [name for name in names if f"`{name}`" not in manual] == []


def test_the_rules_and_the_dashboard_are_shipped_unchanged():
    found = render({f"{name}.enabled": True for name in ("podMonitor", "prometheusRule", "dashboard")})
    assert found["PrometheusRule"]["spec"] == yaml.safe_load((CHART / "files/rules.yaml").read_text())
    assert found["ConfigMap"]["data"] == {"nearfit.json": (CHART / "files/dashboard.json").read_text()}
    scraped, nodes = (found[kind]["spec"]["selector"]["matchLabels"] for kind in ("PodMonitor", "DaemonSet"))
    assert scraped | {"app.kubernetes.io/component": "node"} == nodes


SCHEDULING = {"scheduler.enabled": True, "scheduler.kubeSchedulerImage": "stock"}


def test_the_scheduler_gets_the_printed_configuration_and_may_have_every_setting():
    found = render(SCHEDULING | {"scheduler.config.scheduler-name": ["a", "b"]})
    printed = nearfit("scheduler", "--print-config", "--scheduler-name=a,b", env={}).stdout
    annotations = found["Deployment"]["spec"]["template"]["metadata"]["annotations"]
    assert json.loads(annotations["config.nearfit.io/kube-scheduler"]) == yaml.safe_load(printed)
    allowed = json.loads((CHART / "values.schema.json").read_text())["properties"]["scheduler"]["properties"]
    fixed = "tls-|listen|probe-address|role|lease-namespace"
    assert allowed["config"]["properties"].keys() == {key for key in SCHEDULER if not re.match(fixed, key)}
    manual = (DEPLOY.parent / "docs/rbac.md").read_text()
    assert [
        name
        for rule in found["Role"]["rules"] + found["ClusterRole"]["rules"]
        for name in rule["resources"]
        if f"`{name}`" not in manual
    ] == []
    with pytest.raises(AssertionError, match="kubeSchedulerImage"):
        render({"scheduler.enabled": True})


def test_the_ray_exporter_only_reads():
    found = render({"rayExporter.enabled": True, "mode": "exporter"})
    assert {verb for rule in found["ClusterRole"]["rules"] for verb in rule["verbs"]} == {"list", "watch"}
    assert dry_run(*found.values()) == ""


def dry_run(*objects):
    listing = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
    return refusal("create", "--dry-run=server", "-f", "-", stdin=listing)


def deployment(name, limits):
    labels = {"app": name}
    template = {"metadata": {"labels": labels}, "spec": pod(name, container(limits))["spec"]}
    spec = {"replicas": 0, "selector": {"matchLabels": labels}, "template": template}
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec}


@pytest.fixture
def policy(cluster):
    kubectl("create", "-f", "-", stdin=json.dumps(deployment("older", {MEMORY: "16Gi"})))
    text = helm("template", "nearfit", CHART, "--show-only=templates/request-policy.yaml")
    kubectl("create", "-f", "-", stdin=text)
    eventually(lambda: dry_run(pod("a", container({COUNT: 1}))))
    yield
    kubectl("delete", "-f", "-", stdin=text)
    kubectl("delete", "deployment/older")
    eventually(lambda: not dry_run(pod("a", container({COUNT: 1}))))


def test_the_policy_refuses_just_what_the_node_would_and_in_its_words(policy):
    grid = itertools.product([0, 3, 4, 1000], [0, 100, 101, 150, 300], [0, 1, 2, 3])
    cases = [dict(zip((MEMORY, PERCENT, COUNT), amounts, strict=True)) for amounts in grid]
    cases += [{MEMORY: 1, WHOLE: 1}, {HOST: 1, WHOLE: 1}, {HOST: 2**20 - 1}, {MEMORY: 1, PERCENT: 2**20}]
    cases += [{name: size} for name in (MEMORY, HOST) for size in (16 * GIB, 16 * 10**9, 2**29)]
    expected = {}
    for number, limits in enumerate(cases):
        try:
            ContainerRequest.from_limits("main", limits)
        except InvalidRequest as error:
            expected[str(number)] = str(error).replace("'", '"')

    said = dry_run(*(pod(f"p{number}", container(limits)) for number, limits in enumerate(cases)))

    assert dict(re.findall(r'"p(\d+)".*? denied request: (.*)', said)) == expected
    assert 20 < len(expected) < len(cases) - 20


def test_a_value_makes_the_policy_refuse_a_percent_alone(policy):
    alone, both = pod("a", container({PERCENT: 50})), pod("b", container({PERCENT: 50, MEMORY: 1}))
    assert dry_run(alone, both) == ""
    strict = ("--show-only=templates/request-policy.yaml", "--set=admissionPolicy.requireGpuMemory=true")
    kubectl("apply", "-f", "-", stdin=helm("template", "nearfit", CHART, *strict))
    eventually(lambda: "gpu-percent needs nearfit.io/gpu-memory-gib beside it" in dry_run(alone))
    assert dry_run(both) == ""


def test_the_policy_reads_suffixes_init_containers_and_workloads(policy):
    bad = container({MEMORY: "16Gi"}, "fetch")
    job = {"template": {"spec": pod("a", bad, restartPolicy="Never")["spec"]}}
    cron = {"schedule": "@daily", "jobTemplate": {"spec": job}}
    for found in (
        pod("a", container({}), initContainers=[bad]),
        deployment("a", {MEMORY: "16Gi"}),
        {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "a"}, "spec": job},
        {"apiVersion": "batch/v1", "kind": "CronJob", "metadata": {"name": "a"}, "spec": cron},
    ):
        assert "looks like bytes. Write 16, with no unit." in dry_run(found)
    assert "looks like bytes" in dry_run(pod("a", container({MEMORY: "7Pi"})))
    assert "nearfit.io/gpu-memory is unknown" in dry_run(pod("a", container({"nearfit.io/gpu-memory": 1})))
    assert "more than 64" in dry_run(pod("a", *(container({MEMORY: 1}, f"c{n}") for n in range(65))))
    examples = [found for path in DEPLOY.glob("examples/*") for found in yaml.safe_load_all(path.read_text())]
    examples = [found for found in examples if "." not in found["apiVersion"]]
    assert (
        dry_run(*examples, pod("plain", {"name": "a", "image": "a"}), deployment("good", {MEMORY: 16})) == ""
    )
    assert refusal("label", "deployment/older", "a=b") == ""
    assert "looks like bytes" in refusal("set", "image", "deployment/older", "main=other")
