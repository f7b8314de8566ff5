"""On the real API server, the chart's policy and `nearfit convert` give the same results.

The cluster needs the MutatingAdmissionPolicy API; see the Makefile.
"""

import json
import re

import pytest
import yaml

from nearfit.model.request import MOST_CONTAINERS
from tests.convert.cases import CONVERTED, CORES, FRACTION, MIB, REFUSED, one
from tests.support.cluster import DEPLOY, container, helm, kubectl, pod, refusal
from tests.support.node import COUNT, MEMORY, PERCENT, WHOLE, nearfit
from tests.support.waiting import eventually

CREATE = ("create", "--dry-run=server", "-o", "json", "-f", "-")
API = "admissionregistration.k8s.io/{}/MutatingAdmissionPolicy"


def render(*flags):
    only = ["-s", "templates/convert-policy.yaml", "-s", "templates/request-policy.yaml"]
    return helm(
        "template",
        "nearfit",
        DEPLOY / "chart",
        "--kube-version=1.34.0",
        "--set=admissionPolicy.convert=true",
        *only,
        *flags,
    )


def listed(pods):
    items = [pod | {"metadata": pod["metadata"] | {"name": f"case-{n}"}} for n, pod in enumerate(pods)]
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": items})


def admitted(manifests):
    """One kubectl call for all the pods, which it prints one after another."""
    printed = json.loads("[" + kubectl(*CREATE, stdin=manifests).replace("\n}\n{", "\n},{") + "]")
    return [(pod["metadata"].get("annotations"), pod["spec"]) for pod in printed]


PODS = listed(pod for pod, _ in CONVERTED.values())


@pytest.fixture(scope="module")
def by_the_command():
    """The command's output as admitted with no policy. The policy is installed afterwards."""
    output = nearfit("convert", input=PODS)
    assert output.returncode == 0, output.stderr
    results = admitted(output.stdout)

    policies = render("--dry-run=server")
    kubectl("create", "-f", "-", stdin=policies)
    try:
        eventually(lambda: refusal(*CREATE, stdin=json.dumps(one({}, {FRACTION: "2"}))))
        eventually(lambda: not refusal(*CREATE, stdin=json.dumps(one({}, {FRACTION: ".5"}))))
        yield results
    finally:
        kubectl("delete", "--ignore-not-found", "-f", "-", stdin=policies)


def test_the_policy_converts_pods_as_the_command_does(by_the_command):
    by_the_policy = dict(zip(CONVERTED, admitted(PODS), strict=True))
    assert by_the_policy == dict(zip(CONVERTED, by_the_command, strict=True))


def test_the_policy_refuses_what_the_command_refuses_with_the_same_fix(by_the_command):
    errors = refusal(*CREATE, stdin=listed(pod for pod, _, _ in REFUSED.values()))
    reasons = dict(re.findall(r'"case-(\d+)".*nearfit-convert.* denied request: (.*)', errors))
    fixes = {case: fix for case, (_, _, fix) in REFUSED.items()}
    assert [case for n, case in enumerate(fixes) if fixes[case] not in reasons.get(str(n), "")] == [], errors


def test_a_pod_with_the_most_containers_stays_within_cels_cost_limit(by_the_command):
    containers = [container({WHOLE: 2, MIB: 1000, CORES: 1}, f"c{n}") for n in range(MOST_CONTAINERS)]
    [(_, spec)] = admitted(json.dumps(pod("large", *containers)))
    assert [c["resources"]["limits"] for c in spec["containers"]] == [
        {COUNT: "2", MEMORY: "2", PERCENT: "2"}
    ] * MOST_CONTAINERS


def test_a_request_is_refused_while_the_mutating_policy_is_not_in_force(by_the_command):
    binding = kubectl("get", "mutatingadmissionpolicybinding", "nearfit-convert", "-o", "json")
    kubectl("delete", "-f", "-", stdin=binding)
    try:
        for case in (one({}, {FRACTION: "0.5"}), one({MIB: 1024})):
            assert "was not converted" in eventually(
                lambda case=case: refusal(*CREATE, stdin=json.dumps(case))
            )
    finally:
        kubectl("create", "-f", "-", stdin=binding)
        eventually(lambda: not refusal(*CREATE, stdin=json.dumps(one({MIB: 1024}))))


@pytest.mark.parametrize("served", [["v1alpha1"], ["v1alpha1", "v1beta1"], ["v1beta1", "v1"]])
def test_the_chart_uses_the_newest_version_that_the_cluster_serves(served):
    objects = yaml.safe_load_all(render(*(f"--api-versions={API.format(version)}" for version in served)))
    versions = [found["apiVersion"] for found in objects if found["kind"].startswith("Mutating")]
    assert versions == [f"admissionregistration.k8s.io/{served[-1]}"] * 2


def test_without_the_api_the_chart_gives_the_fix():
    with pytest.raises(AssertionError, match=r"does not serve.*nearfit convert"):
        render()


def test_with_our_scheduler_on_converted_pods_go_to_it():
    values = "scheduler.enabled=true,scheduler.kubeSchedulerImage=a,scheduler.config.scheduler-name=gpus"
    assert """path: '/spec/schedulerName', value: "gpus"}""" in render(
        f"--api-versions={API.format('v1')}", f"--set={values}"
    )
