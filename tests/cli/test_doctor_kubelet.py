"""What `nearfit doctor` says of the kubelet's version and of NVIDIA's DRA driver."""

import json
import os
import re
from pathlib import Path

import pytest

from nearfit.model.versions import OLDEST_MINOR, SUPPORTED_KUBERNETES
from tests.support.api_server import NODE
from tests.support.dra import dra_driver
from tests.support.node import nearfit
from tests.support.rigs import listening

ROOT = Path(__file__).parents[2]


def finding(rig, name, env=None, **flags):
    rig.prepare(flags)
    flags = (f"--{key}={value}" for key, value in rig.flags.items())
    result = nearfit("doctor", "-o", "json", *flags, env=os.environ | rig.standin.env | (env or {}))
    [found] = [check for check in json.loads(result.stdout)["checks"] if check["check"] == name]
    return found["result"], found["message"]


@pytest.mark.parametrize(
    ("version", "result"),
    [("v1.30.14", "fault"), ("v1.31.0", "ok"), ("v1.37.3-gke.100", "ok"), ("v1.38.0+k3s1", "warning")],
)
def test_the_kubelets_version_is_checked_against_the_supported_range(rig, api_server, version, result):
    api_server.objects["nodes"][NODE]["status"] = {"nodeInfo": {"kubeletVersion": version}}
    assert finding(rig, "kubernetes", api_server.env, api_server="auto") == (
        result,
        f"The kubelet is '{version}', and nearfit supports Kubernetes 1.31 to 1.37.",
    )


def test_without_rbac_to_list_nodes_the_version_check_is_skipped(rig, api_server):
    api_server.statuses = {"nodes": 403}
    result, message = finding(rig, "kubernetes", api_server.env, api_server="auto")
    assert result == "skipped" and "allow nearfit to list nodes" in message


@pytest.mark.parametrize(
    "page", ["README.md", "docs/install.md", "docs/node.md", "deploy/chart/templates/daemonset.yaml"]
)
def test_every_page_states_the_same_range(page):
    text = (ROOT / page).read_text()
    assert set(re.findall(r"Kubernetes (1\.[0-9]+ to 1\.[0-9]+)", text)) == {SUPPORTED_KUBERNETES}
    assert set(re.findall(r'semverCompare "<1\.([0-9]+)', text)) <= {str(OLDEST_MINOR)}


def test_nvidias_dra_driver_is_a_fault(rig):
    with dra_driver(rig):
        result, message = finding(rig, "rival-plugin")
    assert result == "fault" and "NVIDIA's DRA driver gpu.nvidia.com" in message


def test_our_own_whole_gpus_are_not_taken_for_another_plugins(rig):
    rig.start()
    rig.kubelet.write_checkpoint()
    with listening(rig.host.plugins / "rdma.sock"):
        assert finding(rig, "rival-plugin") == ("ok", "No other plugin advertises these GPUs.")
