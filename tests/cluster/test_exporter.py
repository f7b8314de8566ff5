"""The exporter and the limits, with real pods."""

import pytest

from tests.support.cluster import container, kubectl, pod
from tests.support.node import GIB, MEMORY, PERCENT, WHOLE, Node, nearfit
from tests.support.standin import gpu
from tests.support.waiting import eventually

pytestmark = pytest.mark.timeout(300)


@pytest.fixture
def lab(cluster):
    cluster.standin.describe(gpu(0), gpu(1))
    return cluster


@pytest.mark.parametrize("api_server", ["auto", "none"])
def test_alone_it_learns_another_plugins_grants_from_the_real_kubelet(lab, tmp_path, api_server):
    lab.start_node(whole_gpus="1")
    lab.wait_for_allocatable({WHOLE: 1})
    flags = {
        "state-dir": str(tmp_path),
        "api-server": api_server,
        "pod-labels": "team,example.com/costCentre",
    }
    exporter = Node(flags, tmp_path / "exporter.log", lab.standin.env, "exporter")
    try:
        labels = {"team": "vision", "example.com/costCentre": "42", "secret": "x"}
        lab.run(pod("holder", container({WHOLE: 1}), labels=labels), pod("stray", container({})))
        lab.standin.also(*(f"proc gpu=1 pid={pid} mem=2G sm=10" for pid in lab.processes().values()))

        expected = {("holder", lab.uid("holder")): 1, ("stray", lab.uid("stray")): 0}
        eventually(lambda: exporter.series("container_gpu_granted", "pod", "pod_uid") == expected)
        assert exporter.series("container_gpu_memory_used_bytes", "pod") == {
            "holder": 2 * GIB,
            "stray": 2 * GIB,
        }
        assert set(exporter.series("source_up", "source").values()) == {1}
        eventually(lambda: exporter.series("pod_numa_memory_used_bytes", "pod", "numa")["holder", "0"] > 0)
        scrape = exporter.get("/metrics")
        assert ('{label_example_com_cost_centre="42",label_team="vision",' in scrape) == (
            api_server == "auto"
        )
        assert "secret" not in scrape
        shown = nearfit("top", "--once", "--state-dir", tmp_path).stdout
        assert "default/holder/main" in shown and f"{lab.processes()['holder', 'main']} sh" in shown
        lab.delete("--all")
        eventually(lambda: "nearfit_container" not in exporter.get("/metrics"))
    finally:
        exporter.kill()


def test_an_overrun_is_an_event_and_an_eviction_only_if_opted_in_and_within_budget(lab):
    lab.start_node(overrun_grace="1s")
    lab.wait_for_allocatable({MEMORY: 158})
    lab.run(
        *(pod(name, container({MEMORY: 5}), labels={"job": name}) for name in ("hog", "modest", "guarded"))
    )
    use = {"hog": 6, "modest": 5, "guarded": 6}
    lines = [f"proc gpu=0 pid={pid} mem={use[name]}G" for (name, _), pid in lab.processes().items()]
    lab.standin.also(*lines)

    eventually(lambda: len(lab.events("GpuMemoryOverrun")) == 2)
    assert "uses 6144 MiB of GPU 0, and is allocated 5120" in kubectl("describe", "pod/hog")

    lab.standin.also(*lines, "fail call=nvmlDeviceGetGraphicsRunningProcesses code=999")
    kubectl("create", "pdb", "guard", "--selector=job=guarded", "--min-available=1")
    lab.node.kill()
    lab.start_node(evict_overruns="true")
    lab.node.reconciles(4)
    lab.node.wait_for_more(4, "gpu_samples_total", "gpu")
    assert not any("deletionTimestamp" in found["metadata"] for found in lab.pods().values())
    assert len(lab.pods()) == 3

    lab.standin.also(*lines)
    eventually(lambda: set(lab.pods()) == {"modest", "guarded"})
    eventually(lambda: "a disruption budget may forbid it" in lab.node.log.read_text())
    in_force = {"modest": "eviction", "guarded": "eviction"}
    eventually(lambda: {g["pod"]: g["limits"]["memory"] for g in lab.node.status()["grants"]} == in_force)
    kubectl("delete", "pdb", "guard")
    eventually(lambda: set(lab.pods()) == {"modest"}, 40)
    assert lab.node.series("overrun_evictions_total") == {(): 2}


def test_mps_reaches_the_container(lab, tmp_path):
    for name in ("pipes/control", "shm/segment"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    lab.start_node(mps_pipe_dir=tmp_path / "pipes", mps_shm_dir=tmp_path / "shm")
    lab.wait_for_allocatable({MEMORY: 158})

    lab.run(pod("client", container({MEMORY: 4, PERCENT: 30})))

    script = "echo $(ls $CUDA_MPS_PIPE_DIRECTORY) $(ls /dev/shm) $CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"
    assert kubectl("exec", "client", "--", "sh", "-c", script) == "control segment 0=4096M\n"
