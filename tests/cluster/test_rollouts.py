"""nodeConfigs and maxSurge under running pods, with the real chart, image and DaemonSet controller."""

import json
import urllib.error
import urllib.request
from pathlib import Path

import pytest

from tests.support.chart import OURS, install, load_images, values_for
from tests.support.cluster import container, helm, kubectl, pod
from tests.support.node import MEMORY, WHOLE
from tests.support.standin import gpu
from tests.support.waiting import eventually

pytestmark = pytest.mark.timeout(400)

NO_WAIT = "--wait=hookOnly"


@pytest.fixture
def lab(cluster, standin_library):
    load_images(standin_library.parent)
    cluster.standin.describe(gpu(0), gpu(1))
    yield cluster
    print(kubectl("get", "pods,events", "--all-namespaces"))
    print(*map(Path.read_text, Path("/var/log/pods").glob("*/nearfit/*")))
    cluster.delete("--all")
    kubectl("delete", "node/other", "--ignore-not-found")
    kubectl("label", "node/lab", "nearfit.io/config-")
    helm("uninstall", "nearfit", *OURS, "--no-hooks")
    eventually(lambda: not plugins(), 40)


def plugins():
    """Those on the lab's node, oldest first."""
    found = json.loads(kubectl("get", "pods", *OURS, "--field-selector=spec.nodeName=lab", "-o=json"))[
        "items"
    ]
    return sorted(found, key=lambda plugin: plugin["metadata"]["creationTimestamp"])


def name_of(plugin):
    return plugin["metadata"]["name"]


def is_ready(plugin):
    return any(status["ready"] for status in plugin["status"].get("containerStatuses", []))


def only_plugin(other_than=None):
    def settled():
        found = plugins()
        is_new = len(found) == 1 and (not other_than or name_of(found[0]) != name_of(other_than))
        return is_new and is_ready(found[0]) and found[0]

    return eventually(settled, 90)


def wait_for_a_standby_that_says(text):
    def says():
        found = plugins()
        assert len(found) == 2 and not is_ready(found[1])
        try:
            urllib.request.urlopen(f"http://{found[1]['status']['podIP']}:9480/readyz").close()
        except urllib.error.HTTPError as error:
            return text in error.read().decode() and found[1]
        except urllib.error.URLError:
            return None

    return eventually(says, 60)


def grants(plugin):
    return json.loads(kubectl("exec", *OURS, name_of(plugin), "--", "nearfit", "status", "-o", "json"))[
        "grants"
    ]


def test_a_changed_label_changes_the_settings_under_a_running_pod(lab):
    configs = {"mixed": {"whole-gpus": [1]}}
    values = {
        "config.whole-gpus": "none",
        "nodeConfigs": configs,
        "host.stateDir": str(lab.directory / "state"),
    }
    install(values_for(lab.standin) | values)
    plugin = only_plugin()
    lab.wait_for_allocatable({MEMORY: 158})
    lab.run(pod("slice", container({MEMORY: 20})))
    processes, granted = lab.processes(), grants(plugin)

    for label, daemon_set, allocatable in (
        ("mixed", "nearfit-config-mixed", {MEMORY: 79, WHOLE: 1}),
        ("misspelt", "nearfit", {MEMORY: 158, WHOLE: 0}),
    ):
        kubectl("label", "node/lab", f"nearfit.io/config={label}", "--overwrite")

        plugin = only_plugin(other_than=plugin)
        assert plugin["metadata"]["ownerReferences"][0]["name"] == daemon_set
        lab.wait_for_allocatable(allocatable)
        assert (lab.processes(), grants(plugin)) == (processes, granted)

    notes = helm("get", "notes", "nearfit", *OURS)
    selector = notes.partition("-l '")[2].partition("'")[0]
    assert kubectl("get", "nodes", "-l", selector, "-o=name") == "node/lab\n"


def test_a_surge_stops_for_a_broken_release_or_node_and_then_upgrades_under_running_pods(lab):
    values = values_for(lab.standin) | {"maxSurge": 1, "config.whole-gpus": [1]}
    values["host.stateDir"] = str(lab.directory / "state")
    install(values | {"maxSurge": 0}, NO_WAIT)
    old = only_plugin()
    lab.wait_for_allocatable({MEMORY: 79, WHOLE: 1})
    lab.run(pod("slice", container({MEMORY: 20})), pod("whole", container({WHOLE: 1})))

    install(values | {"host.driverRoots": ["/nowhere"]}, NO_WAIT)

    broken = wait_for_a_standby_that_says("the serving instance has GPUs")
    lab.run(pod("during", container({MEMORY: 20})))
    processes, granted = lab.processes(), grants(old)
    assert [(name_of(p), is_ready(p)) for p in plugins()] == [(name_of(old), True), (name_of(broken), False)]

    # To the controller, a node with no kubelet looks like one whose new pod failed after it took over.
    other = {"name": "other", "labels": {"kubernetes.io/os": "linux"}}
    kubectl("create", "-f", "-", stdin=json.dumps({"apiVersion": "v1", "kind": "Node", "metadata": other}))
    install(values | {"image.tag": "2"}, NO_WAIT)

    new = wait_for_a_standby_that_says("no ready pod on 1 of its nodes, and maxUnavailable is 1")
    assert name_of(plugins()[0]) == name_of(old)

    install(values | {"image.tag": "2", "maxUnavailable": 2}, NO_WAIT)

    plugin = only_plugin(other_than=old)
    assert name_of(plugin) == name_of(new) and plugin["status"]["containerStatuses"][0]["restartCount"] == 0
    assert (lab.processes(), grants(plugin)) == (processes, granted)
    lab.wait_for_allocatable({MEMORY: 79, WHOLE: 1})
    lab.run(pod("after", container({MEMORY: 20})))


def test_with_the_hosts_network_max_surge_does_not_stall_the_rollout(lab):
    values = values_for(lab.standin) | {"maxSurge": 1, "hostNetwork": True, "config.api-server": "none"}
    install(values, NO_WAIT)
    old = only_plugin()

    install(values | {"image.tag": "2"}, NO_WAIT)

    assert only_plugin(other_than=old)["spec"]["containers"][0]["image"].endswith(":2")
    assert "maxSurge has no effect with hostNetwork" in helm("get", "notes", "nearfit", *OURS)
