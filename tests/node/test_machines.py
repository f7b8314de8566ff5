"""Device lists and NUMA layouts that have broken similar plugins, against the real process."""

import re

import pytest

from nearfit.node.frontends.deviceplugin.device_lists import LARGEST_LIST, DeviceList, Item, encoded_size
from nearfit.node.frontends.deviceplugin.servicers import listing
from nearfit.simulation.kubelet import NotStarted
from tests.support.node import COUNT, GIB, HOST, MEMORY, PERCENT, WHOLE, nearfit
from tests.support.rigs import gpus_of
from tests.support.standin import gpu, uuid
from tests.support.waiting import eventually


def counts(rig):
    return {resource: len(rig.kubelet.healthy(resource)) for resource in rig.kubelet.plugins}


def topology(rig):
    return [[node.ID for node in device.topology.nodes] for device in rig.kubelet.plugins[WHOLE].devices]


def in_sysfs(rig, path, text):
    file = rig.host.root / "sys" / path
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"{text}\n")


def test_eight_large_gpus_and_terabytes_of_memory_fit_the_kubelets_limit(rig):
    rig.standin.describe(*(gpu(i, 141, i // 4) for i in range(8)))
    rig.numa((0, 4097, "0-3", [10, 21]), (1, 4097, "4-7", [21, 10]))
    rig.start()
    assert counts(rig) == {MEMORY: 8 * 140, PERCENT: 800, COUNT: 8 * 140, HOST: 8192, WHOLE: 8}


@pytest.mark.parametrize("count", [0, 1, 10, 11, 1234])
def test_a_list_is_measured_exactly_before_it_is_built(count):
    offer = DeviceList({f"mem-{number}": Item(healthy=False) for number in range(count)})
    assert encoded_size("mem", count) == listing(offer.items).ByteSize()


def test_a_list_that_cannot_fit_is_refused_at_start_with_the_unit_that_would(rig):
    rig.numa((0, 600_000, "0-3", [10]))
    node = rig.launch()
    assert node.child.wait(60) == 1
    assert f"the kubelet accepts {LARGEST_LIST}. Units of 4 GiB would fit" in node.log.read_text()


@pytest.mark.parametrize("when", ["before the start", "while running", "while we were down"])
def test_one_lost_gpu_costs_only_its_own_slices(rig, when):
    rig.standin.describe(*(gpu(i) for i in range(4)))
    held = {}
    if when != "before the start":
        rig.start()
        held = {i: rig.run(f"p{i}", {MEMORY: 50}) for i in range(4)}
    if when == "while we were down":
        rig.node.kill()
    rig.standin.also("lost gpu=1")
    if when != "while running":
        rig.start()

    eventually(lambda: counts(rig)[MEMORY] == 3 * 79 and counts(rig)[PERCENT] == 300)
    healthy = set(rig.kubelet.healthy(MEMORY))
    for index, pod in held.items():
        assert len(healthy.intersection(pod.held["main"][MEMORY][0])) == (0 if index == 1 else 50)
    assert sorted(gpus_of(rig.run(f"q{i}", {MEMORY: 20, PERCENT: 60}))[0] for i in range(3)) == [0, 2, 3]
    assert any("GPU 1" in text and "GPU is lost" in text for text in rig.node.status()["warnings"])
    eventually(lambda: set(rig.node.series("gpu_memory_used_bytes", "gpu")) == {"0", "2", "3"})
    if held:
        assert rig.node.series("gpu_healthy", "gpu") == {"0": 1, "1": 0, "2": 1, "3": 1}
        with pytest.raises(NotStarted, match="its GPU 1 is unhealthy"):
            rig.kubelet.start_containers(held[1])
    rig.standin.also()
    eventually(lambda: counts(rig)[MEMORY] == 4 * 79)


def test_one_lost_whole_gpu_leaves_the_others_allocating(rig):
    rig.standin.describe(*(gpu(i) for i in range(4)))
    rig.start(whole_gpus="all")
    rig.standin.also("lost gpu=3")
    eventually(lambda: counts(rig)[WHOLE] == 3)
    assert gpus_of(rig.run("a", {WHOLE: 3})) == [0, 1, 2]


UNIFIED = [f"gpu uuid={uuid(0)} mem=1G pci=000f:01:00.0", "fail call=nvmlDeviceGetMemoryInfo code=3"]


@pytest.mark.parametrize("lines", [UNIFIED, [f"gpu uuid={uuid(0)} mem=0 pci=000f:01:00.0"]])
def test_a_gpu_with_unified_memory_is_offered_whole_and_has_no_memory_series(rig, lines):
    rig.standin.describe(*lines)
    in_sysfs(rig, "bus/pci/devices/000f:01:00.0/numa_node", 1)
    rig.start()

    assert (counts(rig), topology(rig)) == ({WHOLE: 1, HOST: 128}, [[1]])
    eventually(lambda: rig.node.series("gpu_utilization_ratio", "gpu"))
    assert not re.search(r"nearfit_gpu_memory_\w+_bytes", rig.node.get("/metrics"))


def test_unified_memory_is_sliced_when_sized_and_is_not_sold_twice(rig):
    rig.standin.describe(*UNIFIED)
    rig.numa((0, 121, "0-19", [10]))
    rig.start(unified_gpu_memory="96Gi")
    assert counts(rig) == {MEMORY: 96, PERCENT: 100, COUNT: 96, HOST: 24, WHOLE: 1}


def test_a_gpu_in_mig_mode_is_in_no_pool(rig):
    rig.standin.describe(gpu(0, extra="mig=1"), gpu(1, 24), gpu(2, extra="mig=1"))
    rig.start(whole_gpus="2")
    assert counts(rig) == {MEMORY: 23, PERCENT: 100, COUNT: 23, HOST: 128}
    assert gpus_of(rig.run("a", {MEMORY: 5})) == [1]


@pytest.mark.parametrize("how", ["no library", "no driver", "no GPUs", "backend none"])
def test_a_node_with_no_gpu_serves_numa_memory(rig, how):
    rig.standin.describe(*(["fail call=nvmlInit code=9"] if how == "no driver" else []))
    rig.start(
        {"LD_LIBRARY_PATH": ""} if how == "no library" else {},
        gpu_backend="none" if how == "backend none" else "nvml",
    )
    assert counts(rig)[HOST] == 128
    assert rig.mems(rig.run("a", {HOST: 8})) == "0"


def test_a_driver_that_comes_up_late_is_picked_up(rig):
    rig.standin.also("fail call=nvmlInit code=9")
    rig.start()
    assert "NVML did not start: Driver Not Loaded" in rig.node.status()["warnings"][0]
    rig.standin.also()
    eventually(lambda: len(rig.kubelet.healthy(MEMORY)) == 158)


def test_of_34_numa_nodes_only_the_two_with_cpus_are_sold_or_named(rig):
    for node in range(34):
        row = [10 if other == node else 40 if other < 2 and node < 2 else 80 for other in range(34)]
        row[0] = 11 if node == 2 else row[0]
        rig.numa(
            (node, 481 if node < 2 else 184 * (node % 8 == 2), {0: "0-71", 1: "72-143"}.get(node, ""), row)
        )
    rig.standin.describe(gpu(0, 184, None), gpu(1, 184, 1), gpu(2, 184, 1))
    in_sysfs(rig, "bus/pci/devices/0000:1b:00.0/numa_node", 2)
    rig.start(whole_gpus="0,1")

    assert (counts(rig)[HOST], topology(rig)) == (960, [[0], [1]])
    assert rig.mems(rig.run("a", {MEMORY: 10, HOST: 400})) == "1"
    assert len(nearfit("status", "--state-dir", rig.host.state).stdout.splitlines()) < 20


def test_a_gpu_on_a_node_without_memory_uses_the_nearest_and_says_so(rig):
    for node, gib in enumerate([0, 64, 64, 0]):
        cpus = f"{6 * node}-{6 * node + 5},{24 + 6 * node}-{29 + 6 * node}"
        rig.numa((node, gib, cpus, [10 if other == node else 12 for other in range(4)]))
    rig.standin.describe(gpu(0, numa=0), gpu(1, numa=3))
    rig.start()

    assert [rig.mems(rig.run(name, {MEMORY: 50, HOST: 8})) for name in "ab"] == ["1", "1"]
    status = rig.node.status()
    assert [row["allocatable_bytes"] // GIB for row in status["numa"]] == [0, 63, 63, 0]
    assert [(g["numa"], g["memory_numa"], g["local"]) for g in status["gpus"]] == [
        (0, 1, False),
        (3, 1, False),
    ]


def test_unknown_locality_is_neither_the_first_node_nor_the_last(rig):
    rig.standin.describe(gpu(0, numa=None), gpu(1, numa=None))
    in_sysfs(rig, "bus/pci/devices/0000:1b:00.0/numa_node", -1)
    rig.start(whole_gpus="0")

    assert topology(rig) == [[]]
    assert [row["numa"] for row in rig.node.status()["gpus"]] == [None, None]
    assert gpus_of(rig.run("a", {MEMORY: 10, HOST: 8})) == [1]
    text = nearfit("status", "--state-dir", rig.host.state).stdout
    assert "local memory is not guaranteed" in " ".join(text.split())


@pytest.mark.parametrize(
    ("nodes", "gpu_node", "pinned"),
    [
        ([(1, 16, "0-3", [10])], 1, "1"),
        ([(0, 16, "0-3", [10, 40]), (8, 16, "4-7", [40, 10])], 8, "8"),
        ([(0, 16, "0", [10, 40, 40]), (8, 0, "1", [40, 10, 20]), (10, 16, "2", [40, 20, 10])], 8, "10"),
    ],
)
def test_node_ids_are_keys_and_not_positions(rig, nodes, gpu_node, pinned):
    rig.numa(*nodes)
    rig.standin.describe(gpu(0, numa=gpu_node))
    rig.start()
    assert rig.mems(rig.run("a", {MEMORY: 10, HOST: 8})) == pinned


def test_sysfs_outranks_nvml_and_hugepages_and_the_reserve_are_not_offered(rig):
    rig.numa((0, 64, "0-3", [10, 21]), (1, 64, "4-7", [21, 10]))
    in_sysfs(rig, "bus/pci/devices/0000:1b:00.0/numa_node", 1)
    in_sysfs(rig, "devices/system/node/node0/hugepages/hugepages-1048576kB/nr_hugepages", 8)
    in_sysfs(rig, "devices/system/node/node0/hugepages/hugepages-2048kB/nr_hugepages", 1024)
    rig.start(reserved_memory="0=4Gi,1=2Gi")

    assert rig.node.series("numa_memory_allocatable_bytes", "numa") == {"0": 50 * GIB, "1": 62 * GIB}
    assert [row["numa"] for row in rig.node.status()["gpus"]] == [1, 1]


def test_an_affinity_for_several_nodes_counts_only_if_one_has_cpus(desk):
    desk.numa((0, 8, "0", [10] * 3), (1, 8, "1", [10] * 3), (2, 8, "", [10] * 3))
    for index, near in enumerate([(0, 1), (1, 2)]):
        device = desk.source.inventory.devices[index]
        desk.source.inventory.devices[index] = type(device)(index, device.uuid, "", GIB, near_nodes=near)
    desk.start()
    assert [found.numa for found in desk.state.machine.gpus] == [None, 1]
