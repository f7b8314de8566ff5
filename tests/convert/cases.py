"""Pods and what they become. The command and the chart's policy are both held to these tables."""

from tests.support.cluster import container, pod
from tests.support.node import COUNT, HOST, MEMORY, PERCENT, WHOLE

MIB, SHARE, CORES = "nvidia.com/gpumem", "nvidia.com/gpumem-percentage", "nvidia.com/gpucores"
PRIORITY = "nvidia.com/priority"
USE, NO_USE = "nvidia.com/use-gpuuuid", "nvidia.com/nouse-gpuuuid"
POLICY, MODE = "hami.io/gpu-scheduler-policy", "nvidia.com/vgpu-mode"
FRACTION, DEVICES, NAMED = "gpu-fraction", "gpu-fraction-num-devices", "gpu-fraction-container-name"


def one(limits=(), annotations=None, requests=None, **spec):
    main = container(limits)
    if requests is not None:
        main["resources"]["requests"] = requests
    return pod("case", main, annotations=annotations, **spec)


def three(init=(), first=(), second=(), annotations=None):
    return pod(
        "case",
        container(first, "first"),
        container(second, "second"),
        annotations=annotations,
        initContainers=[container(init, "init")],
    )


def annotated(annotations, becomes):
    return one({MIB: 1024}, annotations), one({MEMORY: 1}, becomes)


def unchanged(manifest):
    return manifest, manifest


CONVERTED = {
    "memory and cores": (one({WHOLE: 1, MIB: 3000, CORES: 30}), one({MEMORY: 3, PERCENT: 30})),
    "amounts are totals": (one({WHOLE: 2, MIB: 4096, CORES: 30}), one({COUNT: 2, MEMORY: 8, PERCENT: 60})),
    "each GPU is rounded up": (one({WHOLE: 4, MIB: 1025}), one({COUNT: 4, MEMORY: 8})),
    "no count means one": (one({MIB: 1, "cpu": 1, HOST: 2}), one({MEMORY: 1, "cpu": 1, HOST: 2})),
    "3k is 3000 MiB": (one({MIB: "3k"}), one({MEMORY: 3})),
    "5Ki is 5120 MiB": (one({MIB: "5Ki", CORES: 0}), one({MEMORY: 5})),
    "cores stop at 100": (one({WHOLE: 2, MIB: 1024, CORES: 150}), one({COUNT: 2, MEMORY: 2, PERCENT: 200})),
    "a share": (one({WHOLE: 2, SHARE: 50, CORES: 30}), one({COUNT: 2, PERCENT: 100})),
    "cores above the share": (one({SHARE: 40, CORES: 60}), one({PERCENT: 60})),
    "memory wins over a share": (one({MIB: 2048, SHARE: 90}), one({MEMORY: 2})),
    "a full share is exclusive": (one({MIB: 2048, SHARE: 100}), one({MEMORY: 2, PERCENT: 100})),
    "memory 0 is unset": (one({MIB: 0, SHARE: 25}), one({PERCENT: 25})),
    "cores alone get all the memory": (one({WHOLE: 2, CORES: 30}), one({WHOLE: 2})),
    "all the memory": (one({SHARE: 100}), one({WHOLE: 1})),
    "all the cores": (one({SHARE: 10, CORES: 100}), one({WHOLE: 1})),
    "no GPUs": (one({WHOLE: 0, MIB: 1024}), one({WHOLE: 0})),
    "priority": (one({WHOLE: 1, PRIORITY: 1}), one({WHOLE: 1})),
    "priority is no request": (one({PRIORITY: 1, "cpu": 1}), one({"cpu": 1})),
    "limits and requests": (
        one({WHOLE: 1, MIB: 2048}, requests={WHOLE: 1, MIB: "2Ki", "cpu": 1}),
        one({MEMORY: 2}, requests={MEMORY: 2, "cpu": 1}),
    ),
    "requests alone": (one(requests={MIB: 2048}), one({MEMORY: 2}, requests={MEMORY: 2})),
    "several containers": (
        three({MIB: 1024}, {WHOLE: 1}, {SHARE: 20}),
        three({MEMORY: 1}, {WHOLE: 1}, {PERCENT: 20}),
    ),
    "whole GPUs": unchanged(one({WHOLE: 2})),
    "ours": unchanged(one({MEMORY: 4, PERCENT: 10}, schedulerName="volcano")),
    "HAMi's scheduler": (one(schedulerName="hami-scheduler"), one(schedulerName="default-scheduler")),
    "UUIDs": annotated(
        {USE: "GPU-a1, GPU-b2,", NO_USE: "GPU-c3"}, {"nearfit.io/gpu-uuid": "GPU-a1,GPU-b2,!GPU-c3"}
    ),
    "empty lists": annotated(*unchanged({USE: " ", "nvidia.com/use-gputype": ""})),
    "binpack": annotated({POLICY: "binpack"}, {"nearfit.io/gpu-policy": "pack"}),
    "spread": annotated({POLICY: "numa, spread"}, {"nearfit.io/gpu-policy": "spread"}),
    "our policy wins": annotated(*unchanged({POLICY: "spread", "nearfit.io/gpu-policy": "pack"})),
    "preferences": annotated(
        *unchanged({POLICY: "topology-aware", "nvidia.com/numa-bind": "true", MODE: "mps"})
    ),
    "mutex on whole GPUs": unchanged(one({WHOLE: 1}, {POLICY: "mutex"})),
    "a fraction": (
        one({"cpu": 1}, {FRACTION: "0.5", "team": "a"}, schedulerName="kai-scheduler"),
        one({"cpu": 1, PERCENT: 50}, {"team": "a"}, schedulerName="default-scheduler"),
    ),
    "an exact fraction": (one({}, {FRACTION: "0.070"}), one({PERCENT: 7})),
    "a rounded fraction": (one({}, {FRACTION: ".3333333333333333"}), one({PERCENT: 34})),
    "nearly all": (one({}, {FRACTION: "0.995", DEVICES: "2"}), one({WHOLE: 2})),
    "fractions of several": (one({}, {FRACTION: "0.25", DEVICES: "3"}), one({COUNT: 3, PERCENT: 75})),
    "KAI's memory": (one({}, {"gpu-memory": "2049", DEVICES: "2"}), one({COUNT: 2, MEMORY: 6})),
    "the first container": (three(annotations={FRACTION: "0.5"}), three(first={PERCENT: 50})),
    "a named container": (three(annotations={FRACTION: "0.5", NAMED: "second"}), three(second={PERCENT: 50})),
    "an init container": (three(annotations={FRACTION: "0.5", NAMED: "init"}), three(init={PERCENT: 50})),
    "a name alone": unchanged(one({}, {NAMED: "main"})),
}

# Each pod, the key at which it is refused, and words of the fix.
REFUSED = {
    "bytes": (one({MIB: "4Gi"}), MIB, "number of MiB"),
    "mebibytes": (one({MIB: "500Mi"}), MIB, "number of MiB"),
    "over 100": (one({WHOLE: 1, SHARE: 120}), SHARE, "percent from 0 to 100"),
    "too many GPUs": (one({WHOLE: 5000, MIB: 1024}), WHOLE, "number of GPUs"),
    "cores with a unit": (one({MIB: 1024, CORES: "30M"}), CORES, "number of percent"),
    "one bad container": (three(first={MIB: 1024}, second={SHARE: 101}), SHARE, "percent from 0 to 100"),
    "ours too": (one({MIB: 1024, PERCENT: 10}), PERCENT, "Keep one"),
    "a type": (one({MIB: 1024}, {"nvidia.com/use-gputype": "A100"}), "nvidia.com/use-gputype", "gpu-model"),
    "not a type": (
        one({WHOLE: 1}, {"nvidia.com/nouse-gputype": "T4"}),
        "nvidia.com/nouse-gputype",
        "gpu-model",
    ),
    "MIG": (one({MIB: 1024}, {MODE: "mig"}), MODE, "no MIG instances"),
    "mutex": (one({MIB: 1024}, {POLICY: "binpack,mutex"}), POLICY, "remove mutex"),
    "UUIDs of whole GPUs": (one({WHOLE: 1}, {NO_USE: "GPU-a"}), NO_USE, "would not hold"),
    "UUIDs and all the memory": (one({CORES: 10}, {USE: "GPU-a"}), USE, "would not hold"),
    "not a UUID": (one({MIB: 1024}, {USE: "!GPU-a"}), USE, "not a GPU's UUID"),
    "many UUIDs": (one({MIB: 1024}, {USE: "GPU-a," * 1400}), USE, "Shorten it"),
    "our UUIDs too": (one({MIB: 1024}, {USE: "GPU-a", "nearfit.io/gpu-uuid": "GPU-b"}), USE, "Keep one"),
    **{
        f"fraction {text}": (one({}, {FRACTION: text}), FRACTION, "between 0 and 1")
        for text in ("1", "1.5", "0.0", "0,5", "50%", "")
    },
    "KAI's memory with a unit": (one({}, {"gpu-memory": "2Gi"}), "gpu-memory", "number of MiB"),
    "no devices": (one({}, {FRACTION: "0.5", DEVICES: "0"}), DEVICES, "number of GPUs"),
    "devices alone": (one({}, {DEVICES: "2"}), DEVICES, "Add one"),
    "fraction and memory": (one({}, {FRACTION: "0.5", "gpu-memory": "1"}), "gpu-memory", "Keep one"),
    "fraction and whole": (three(second={WHOLE: 1}, annotations={FRACTION: "0.5"}), FRACTION, "Keep one"),
    "fraction and HAMi": (one({MIB: 1024}, {FRACTION: "0.5"}), FRACTION, "Keep one"),
    "fraction and ours": (one({MEMORY: 1}, {FRACTION: "0.5"}), MEMORY, "Keep one"),
    "no such container": (one({}, {FRACTION: "0.5", NAMED: "gone"}), NAMED, "Name one of its containers"),
}
