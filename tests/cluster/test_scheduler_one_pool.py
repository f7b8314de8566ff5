"""Whole GPUs and slices from one pool, under the real kube-scheduler and kubelet."""

import json

import pytest

from tests.support.cluster import DEPLOY, helm, kubectl
from tests.support.node import MEMORY, PERCENT, WHOLE
from tests.support.scheduler import PLAN, create_all, gang, kube_scheduler, our_pod, pod_group
from tests.support.standin import gpu

pytestmark = pytest.mark.timeout(300)


def gpus_of(cluster, name):
    """Returns the GPUs that the pod's container has, which must be those of its plan."""
    [planned] = json.loads(cluster.pods()[name]["metadata"]["annotations"][PLAN])["gpus"].values()
    assert set(cluster.env(name)["NVIDIA_VISIBLE_DEVICES"].split(",")) == set(planned)
    return set(planned)


def test_each_kind_preempts_the_other_and_a_gang_has_both(cluster, start_scheduler, tmp_path):
    crd = "--set=scheduler.podGroupCrd=true", "-s", "templates/podgroup-crd.yaml"
    kubectl("apply", "-f", "-", stdin=helm("template", DEPLOY / "chart", *crd))
    for value in (1, 2, 3):
        kubectl("create", "priorityclass", f"level-{value}", f"--value={value}")
    cluster.standin.describe(gpu(0, 16), gpu(1, 16))
    cluster.start_node(whole_gpus="auto")
    start_scheduler(listen="127.0.0.1:9481").ready()
    with kube_scheduler(tmp_path):
        cluster.run(our_pod("sized", {MEMORY: 10}), our_pod("alone", {PERCENT: 60}))
        cluster.wait_for_allocatable({WHOLE: 0})

        cluster.run(our_pod("whole", {WHOLE: 2}, priorityClassName="level-1"))
        assert cluster.pods().keys() == {"whole"} and len(gpus_of(cluster, "whole")) == 2
        cluster.wait_for_allocatable({MEMORY: 0})

        cluster.run(our_pod("slice", {MEMORY: 12}, priorityClassName="level-2"))
        assert cluster.pods().keys() == {"slice"}

        members = gang("both", 3, {}, priorityClassName="level-3")
        for member, limits in zip(members, ({WHOLE: 1}, {MEMORY: 6}, {PERCENT: 50}), strict=True):
            member["spec"]["containers"][0]["resources"]["limits"] = limits
        create_all([pod_group("both", 3), *members])
        names = ["both-0", "both-1", "both-2"]
        cluster.wait_until_running(*names)
        whole, sized, alone = (gpus_of(cluster, name) for name in names)
        assert sorted(cluster.pods()) == names and whole != sized == alone
