"""Scrapes of the real process."""

import ast
import re
from pathlib import Path

import pytest

from nearfit.exporter.families import HELP
from tests.support.node import GIB, HOST, MEMORY, PERCENT, samples
from tests.support.scrapes import series_in_both_formats
from tests.support.standin import gpu, uuid
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]
BUSY = [
    f"container_gpu_{name}" for name in ("utilization_ratio", "busy_seconds_total", "energy_joules_total")
]


def used(rig):
    return rig.node.series("container_gpu_memory_used_bytes", "pod", "container")


def test_containers_that_share_a_gpu_each_show_their_own_use(rig):
    rig.start()
    a, b = rig.run("a", {MEMORY: 19, PERCENT: 25, HOST: 32}), rig.run("b", {MEMORY: 10})
    rig.run("idle", {MEMORY: 5})
    worker = rig.host.add_process(a.uid, "a", "main", {})
    rig.standin.also(
        f"proc gpu=0 pid={a.pids['main']} mem=4G sm=20 type=both",
        f"proc gpu=0 pid={worker} mem=2G sm=10",
        f"proc gpu=0 pid={b.pids['main']} mem=1G sm=41",
    )

    eventually(lambda: used(rig) == {("a", "main"): 6 * GIB, ("b", "main"): GIB, ("idle", "main"): 0})
    series = rig.node.series
    eventually(lambda: series("container_gpu_utilization_ratio", "pod") == {"a": 0.3, "b": 0.41, "idle": 0})
    assert series("gpu_utilization_ratio", "gpu") == {"0": 0.71, "1": 0}
    assert series("gpu_memory_used_bytes", "gpu") == {"0": 7 * GIB, "1": 0}
    assert series("gpu_memory_assigned_bytes", "gpu") == {"0": 34 * GIB, "1": 0}
    assert series("container_gpu_compute_assigned_ratio", "pod")["a"] == 0.25
    assert series("numa_memory_free_bytes", "numa") == {"0": 32 * GIB, "1": 64 * GIB}
    assert series("pod_numa_memory_assigned_bytes", "namespace", "pod_uid", "numa") == {
        ("default", a.uid, "0"): 32 * GIB
    }
    rig.standin.also()
    rig.kubelet.delete(a)
    eventually(lambda: a.uid not in rig.node.get("/metrics"))


def test_use_outside_any_allocation_or_pod_is_shown(rig):
    rig.start()
    uid, container_id = "11111111-2222-4333-8444-555555555555", "c" * 64
    for pid, path in {
        7: f"/kubepods/pod{uid}/{container_id}",
        8: "/user.slice",
        9: f"/docker/{'d' * 64}",
    }.items():
        (rig.host.root / f"proc/{pid}").mkdir()
        (rig.host.root / f"proc/{pid}/cgroup").write_text(f"0::{path}\n")
    rig.standin.also(*(f"proc gpu=1 pid={pid} mem=1G" for pid in (7, 8, 9, 10)))

    expected = {(uid, "c" * 12): GIB, ("", ""): 2 * GIB}
    eventually(lambda: rig.node.series("container_gpu_memory_used_bytes", "pod_uid", "container") == expected)
    assert rig.node.series("gpu_processes_unresolved", "gpu") == {"0": 0, "1": 1}


def test_unknown_values_have_no_series(rig):
    rig.start()
    pod = rig.run("a", {MEMORY: 10})
    pid = pod.pids["main"]
    eventually(lambda: used(rig))
    for lines in (
        [f"proc gpu=0 pid={pid} mem=na"],
        ["fail call=nvmlDeviceGetComputeRunningProcesses code=999"],
        ["proc gpu=0 pid=0 mem=1G"],
        [f"proc gpu=0 pid={pid} mem=900G"],
        [f"proc gpu=0 pid={pid} mem=1G", "delay call=* gpu=0 ms=600000"],
    ):
        rig.standin.also(*lines)
        eventually(lambda: not used(rig))
        assert rig.node.series("container_gpu_memory_limit_bytes", "pod") == {"a": 10 * GIB}
        rig.standin.also()
        eventually(lambda: used(rig))


def test_names_stay_text(rig):
    rig.start()
    name = 'a"} 1\n[red]\\\x1b[2J'
    rig.run(name, {MEMORY: 10})
    assert rig.node.series("container_gpu_memory_limit_bytes", "pod") == {name: 10 * GIB}


def declared_instruments():
    """Returns the names, less `nearfit_`, of the instruments that the source of the node and exporter makes.

    The source is read because no one configuration of a running node creates them all.
    """
    suffixes = {"Counter": "_total", "Gauge": "", "Histogram": "", "DurationHistogram": ""}
    for path in (ROOT / "plugin/nearfit").rglob("*.py"):
        if path.relative_to(ROOT).parts[2] in ("scheduler", "ray"):
            continue
        for call in ast.walk(ast.parse(path.read_text())):
            if isinstance(call, ast.Call) and any(keyword.arg == "registry" for keyword in call.keywords):
                kind = ast.unparse(call.func).rpartition(".")[2]
                if kind in suffixes:
                    name = ast.literal_eval(call.args[0])
                    yield name.removeprefix("nearfit_").removesuffix("_total") + suffixes[kind]


def test_the_manual_lists_every_metric():
    manual = (ROOT / "docs/metrics.md").read_text()
    listed = set(re.findall(r"^\| `nearfit_(\w+)` \|", manual, re.MULTILINE))
    assert listed == {*HELP, *declared_instruments()}


def test_a_gpus_own_readings_are_in_base_units(rig):
    rig.standin.describe(gpu(0, extra="temp=61 watts=412 limit=700 sbe=3 dbe=1"))
    rig.start()
    pod = rig.run("video", {MEMORY: 10})
    rig.standin.also(f"proc gpu=0 pid={pod.pids['main']} mem=1G memutil=20 enc=30 dec=40")
    expected = {
        "gpu_temperature_celsius": 61,
        "gpu_power_watts": 412,
        "gpu_power_limit_watts": 700,
        "gpu_sm_clock_hertz": 1.98e9,
        "gpu_ecc_corrected_errors_total": 3,
        "gpu_ecc_uncorrected_errors_total": 1,
        "gpu_memory_utilization_ratio": 0.2,
        "gpu_memory_free_bytes": 78.5 * GIB,
        "gpu_encoder_utilization_ratio": 0.3,
        "container_gpu_encoder_utilization_ratio": 0.3,
        "container_gpu_decoder_utilization_ratio": 0.4,
    }
    eventually(lambda: {name: rig.node.series(name, "gpu").get("0") for name in expected} == expected)
    rig.standin.also("xid gpu=0 code=31", "xid gpu=0 code=31", "xid gpu=0 code=79")
    eventually(lambda: rig.node.series("gpu_xid_errors_total", "xid") == {"31": 2, "79": 1})


@pytest.mark.parametrize(
    ("line", "lost", "failure"),
    [
        ("fail call=nvmlDeviceGetPowerUsage gpu=0 code=3", ["gpu_power_watts"], ("power", "unsupported")),
        (
            "fail call=nvmlDeviceGetUtilizationRates gpu=0 code=999",
            ["gpu_utilization_ratio", "gpu_memory_utilization_ratio"],
            ("utilization", "error"),
        ),
        (
            "fail call=nvmlDeviceGetProcessUtilization gpu=0 code=3",
            [*BUSY, "container_gpu_encoder_utilization_ratio", "container_gpu_decoder_utilization_ratio"],
            ("process_utilization", "unsupported"),
        ),
        (
            "proc gpu=0 pid={worker} sm=250",
            BUSY,
            ("process_utilization", "impossible"),
        ),
        ("proc gpu=0 pid=99999 mem=1G", [], None),
    ],
)
def test_a_failure_costs_only_its_own_series_and_shows(rig, line, lost, failure):
    rig.start()
    pod = rig.run("a", {MEMORY: 10})
    worker = rig.host.add_process(pod.uid, "a", "main", {})
    busy = f"proc gpu=0 pid={pod.pids['main']} mem=1G sm=10"

    def present():
        return {text.rpartition(" ")[0] for text in rig.node.get("/metrics").splitlines() if text[0] != "#"}

    rig.standin.also(busy)
    eventually(lambda: rig.node.series("container_gpu_utilization_ratio", "pod") == {"a": 0.1})
    before = present()
    rig.standin.also(busy, line.format(worker=worker))

    if failure:
        eventually(
            lambda: rig.node.series("gpu_query_failing", "gpu", "query", "reason") == {("0", *failure): 1}
        )
    else:
        eventually(lambda: rig.node.series("gpu_processes_unresolved", "gpu")["0"] == 1)
    assert sorted(series.partition("{")[0] for series in before - present()) == sorted(
        f"nearfit_{n}" for n in lost
    )


def test_a_scrape_does_not_wait_for_a_hanging_gpu_and_shows_its_age(rig):
    rig.start()
    eventually(lambda: len(rig.node.series("gpu_power_watts", "gpu")) == 2)
    rig.standin.also("delay call=* gpu=0 ms=600000")
    eventually(lambda: list(rig.node.series("gpu_power_watts", "gpu")) == ["1"])
    assert rig.node.series("gpu_sample_age_seconds", "gpu")["0"] > 3


def test_a_gpu_lost_before_the_start_shows_as_unhealthy(rig):
    rig.standin.also("lost gpu=0")
    rig.start_exporter()
    assert rig.node.series("gpu_healthy", "gpu", "uuid") == {("0", ""): 0, ("1", uuid(1)): 1}


def test_use_without_an_allocation_is_marked_and_leaves_with_its_process(rig):
    rig.start()
    pod = rig.run("a", {MEMORY: 10})
    _, pid = rig.outsider("stray")
    rig.standin.also(f"proc gpu=0 pid={pid} mem=1G", f"proc gpu=1 pid={pod.pids['main']} mem=1G")

    expected = {("a", "0"): 1, ("a", "1"): 0, ("stray", "0"): 0}
    eventually(lambda: rig.node.series("container_gpu_granted", "pod", "gpu") == expected)
    rig.standin.also()
    eventually(lambda: "stray" not in rig.node.get("/metrics"))


def test_a_pods_pages_come_from_its_cgroup(rig):
    rig.start()
    pod = rig.run("a", {HOST: 4})
    rows = "anon N0=1000 N1=0\nfile N0=24 N1=7\nfile_mapped N0=9 N1=9\nanon_thp N0=9 N1=9\n"
    (rig.host.cgroup(pod.uid) / "memory.numa_stat").write_text(rows)
    eventually(lambda: rig.node.series("pod_numa_memory_used_bytes", "numa") == {"0": 1024, "1": 7})


def test_openmetrics_has_the_same_series_as_the_text_format(rig):
    rig.start(dcgm_names="true")
    pod = rig.run("a", {MEMORY: 10, HOST: 4})
    rig.standin.also(f"proc gpu=0 pid={pod.pids['main']} mem=1G sm=10", "xid gpu=0 code=31")

    def agreed():
        text, openmetrics = series_in_both_formats(rig.node)
        assert text == openmetrics
        assert {name for name, _ in text} >= {
            "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION",
            "nearfit_container_gpu_busy_seconds_total",
            "nearfit_gpu_xid_errors_total",
            "process_resident_memory_bytes",
        }
        return text

    assert ("nearfit_reconcile_duration_seconds_bucket", frozenset({("le", "10")})) in eventually(agreed)


def test_a_scrape_right_after_an_allocation_shows_it_and_the_kubelets_call(rig):
    rig.start()
    for count in range(1, 6):
        rig.node.get("/metrics")
        rig.run(f"pod-{count}", {MEMORY: 10})
        scrape = rig.node.get("/metrics")
        assert sum(samples(scrape, "gpu_memory_assigned_bytes", "gpu").values()) == count * 10 * GIB
        assert samples(scrape, "kubelet_calls_total", "resource", "method")[MEMORY, "Allocate"] == count
