"""What each request becomes, and where requests are found."""

import json
import re

import pytest
import yaml

from nearfit.convert.manifests import convert_text
from nearfit.model.request import ContainerRequest, PlacementOptions
from tests.convert.cases import CONVERTED, CORES, FRACTION, MIB, MODE, REFUSED, one
from tests.support.node import MEMORY, PERCENT, WHOLE


def convert(text):
    return convert_text(text, "in", "default-scheduler")


def key_at(text, message):
    line, column = map(int, message.split(":")[1:3])
    return re.match(r'"?([^":]+)', text.splitlines()[line - 1][column - 1 :])[1]


FORMS = {
    "block": (yaml.safe_dump, yaml.safe_load),
    "flow": (lambda data: yaml.safe_dump(data, default_flow_style=True), yaml.safe_load),
    "json": (lambda data: json.dumps(data, indent="\t"), json.loads),
    "compact json": (lambda data: json.dumps(data, separators=(",", ":")), json.loads),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("case", CONVERTED)
def test_a_request_becomes_ours_once(case, form):
    (before, after), (dump, load) = CONVERTED[case], FORMS[form]

    result = convert(dump(before))

    def as_text(data):
        return json.loads(json.dumps(data), parse_int=str)

    assert (as_text(load(result.text)), result.refusals) == (as_text(after), 0)
    assert convert(result.text).text == result.text


def test_the_node_accepts_every_result():
    for _, after in CONVERTED.values():
        PlacementOptions.from_annotations(after["metadata"]["annotations"])
        for found in after["spec"]["containers"]:
            limits = found["resources"]["limits"]
            is_slice = MEMORY in limits or PERCENT in limits
            assert bool(ContainerRequest.from_limits(found["name"], limits).gpus) == is_slice


# The API server refuses these itself, before the chart's policy can.
INVALID = {
    "half a GPU": (one({WHOLE: 0.5, MIB: 1}), WHOLE, "number of GPUs"),
    "negative": (one({CORES: -5}), CORES, "number of percent"),
    "a variable": (one({MIB: "${MEMORY}"}), MIB, "'${MEMORY}'"),
    "no value": (one({MIB: None}), MIB, "number of MiB"),
    "a list": (one({MIB: [1]}), MIB, "number of MiB"),
    "unequal": (one({MIB: 2048}, requests={MIB: 1024}), MIB, "Make the two equal"),
    "an escape": (one({MIB: "\x1b[2J"}), MIB, r"\x1b[2J"),
    "a quota": ({"spec": {"hard": {f"limits.{MIB}": 1}}}, f"limits.{MIB}", "by hand"),
    "in a string": ({"podSpecPatch": json.dumps(one({MIB: 1}))}, "podSpecPatch", "by hand"),
    "in a list of names": ({"coveredResources": [WHOLE, MIB]}, "coveredResources", "by hand"),
    "a mode on the owner": ({"metadata": {"annotations": {MODE: "mig"}}}, MODE, "Move it"),
    "on the owner": (
        {"metadata": {"annotations": {FRACTION: "0.5"}}, "spec": {"template": one()}},
        FRACTION,
        "Move it",
    ),
    "a list of limits": (
        {"metadata": {"annotations": {FRACTION: "0.5"}}, "spec": {"containers": [{"resources": [1]}]}},
        "resources",
        "not a map",
    ),
}


@pytest.mark.parametrize("case", REFUSED | INVALID)
def test_a_refused_pod_is_left_as_it_was_and_named_with_its_position_and_the_fix(case):
    manifest, key, fix = (REFUSED | INVALID)[case]
    text = yaml.safe_dump(manifest)

    result = convert(text)

    [message] = result.messages
    assert (result.text, result.refusals, key_at(text, message)) == (text, 1, key)
    assert "not converted" in message and fix in message


@pytest.mark.parametrize(
    ("case", "notes"),
    [
        ("amounts are totals", {}),
        ("memory and cores", {MIB: "3000 MiB is rounded up to 3 GiB"}),
        ("cores above the share", {f"{MIB}-percentage": "60% of each GPU's compute and memory"}),
        ("cores alone get all the memory", {CORES: "gets whole GPUs"}),
        ("cores stop at 100", {CORES: "counts as 100"}),
        ("memory wins over a share", {f"{MIB}-percentage": "is removed"}),
        ("no GPUs", {MIB: "0 GPUs"}),
        ("priority", {"nvidia.com/priority": "is removed"}),
        ("nearly all", {FRACTION: "rounded up to 100%"}),
        ("spread", {"hami.io/gpu-scheduler-policy": "'numa' is not carried over"}),
        ("a fraction", {FRACTION: "rounds that memory down", "schedulerName": "gang scheduling"}),
        (
            "preferences",
            dict.fromkeys(
                ["hami.io/gpu-scheduler-policy", "nvidia.com/numa-bind", "nvidia.com/vgpu-mode"],
                "not carried over",
            ),
        ),
    ],
)
def test_it_says_what_it_rounded_or_did_not_carry_over(case, notes):
    text = yaml.safe_dump(CONVERTED[case][0])
    said = {key_at(text, message): message for message in convert(text).messages}
    assert said.keys() == notes.keys() and all(notes[key] in said[key] for key in notes)


KINDS = {
    "Deployment": lambda pod: {"spec": {"template": pod}},
    "CronJob": lambda pod: {"spec": {"jobTemplate": {"spec": {"template": pod}}}},
    "List": lambda pod: {"items": [pod, {"spec": {"template": pod}}]},
    "RayJob": lambda pod: {
        "spec": {
            "rayClusterSpec": {"headGroupSpec": {"template": pod}, "workerGroupSpecs": [{"template": pod}]}
        }
    },
    "PyTorchJob": lambda pod: {"spec": {"pytorchReplicaSpecs": {"Worker": {"template": pod}}}},
    "JobSet": lambda pod: {"spec": {"replicatedJobs": [{"template": {"spec": {"template": pod}}}]}},
    "LeaderWorkerSet": lambda pod: {"spec": {"leaderWorkerTemplate": {"workerTemplate": pod}}},
    "Job": lambda pod: {"spec": {"tasks": [{"template": pod}, {"template": pod}]}},
    "Unknown": lambda pod: {"a": [[{"b": pod}]], "status": {"seen": one({MIB: 1})}},
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("case", ["several containers", "a named container", "UUIDs"])
def test_pods_are_found_in_any_kind(kind, case):
    before, after = ({"kind": kind} | KINDS[kind](pod) for pod in CONVERTED[case])
    assert json.loads(convert(json.dumps(before)).text) == after


def test_resources_with_no_pod_around_them_are_converted():
    text = "spec: {predictor: {model: {resources: {limits: {%s}}}}}"
    assert convert(text % f"{MIB}: 2048").text == text % f"{MEMORY}: 2"


def test_one_refused_pod_does_not_hold_back_the_others():
    (good, converted), bad = CONVERTED["a share"], REFUSED["bytes"][0]
    result = convert(json.dumps({"items": [bad, good]}))
    assert (json.loads(result.text), result.refusals) == ({"items": [bad, converted]}, 1)


def test_a_ray_group_is_told_to_count_its_slice():
    groups = [{"rayStartParams": given, "template": one({MIB: 1024})} for given in ({}, {"num-gpus": "1"})]
    [message] = convert(yaml.safe_dump({"spec": {"workerGroupSpecs": groups}})).messages
    assert message.startswith("in:3:5: note:") and "num-gpus" in message


def test_kais_queue_label_stays_because_a_selector_may_name_it():
    text = yaml.safe_dump(one(labels={"kai.scheduler/queue": "a"}))
    result = convert(text)
    assert (result.text, [key_at(text, m) for m in result.messages]) == (text, ["kai.scheduler/queue"])
