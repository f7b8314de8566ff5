"""The probe process, with the real pynvml on the stand-in."""

import contextlib
import os
import signal

import psutil
import pytest

from nearfit.config.node import load_settings
from nearfit.host.inventory import Inventory
from nearfit.host.nvml.source import NvmlGpus
from nearfit.model.state import NodeState
from tests.support.node import GIB
from tests.support.standin import SOURCE, gpu, uuid
from tests.support.waiting import eventually


@pytest.fixture
def probe(standin, monkeypatch, tasks):
    def start(*lines, timeout=60):
        standin.describe(*lines)
        source = NvmlGpus(0.05, timeout)
        source.start(tasks)
        assert source.settled.wait(30)
        return source

    for name, value in standin.env.items():
        monkeypatch.setenv(name, value)
    return start


def probes():
    found = []
    for child in psutil.Process().children():
        # A child may end while it is being inspected.
        with contextlib.suppress(psutil.NoSuchProcess):
            if child.status() != "zombie" and "probe" in str(child.cmdline()):
                found.append(child.pid)
    return found


def processes(source):
    reading = eventually(lambda: source.readings.get(uuid(0)))
    return {p.pid: (p.memory, p.busy) for p in reading.processes}, reading.processes_reliable


def machine_of(source, tmp_path):
    return Inventory(load_settings({"sys-root": str(tmp_path)}, {}), source).machine(NodeState())


def test_sizes_minor_numbers_and_nvlink_bridges_are_read(probe, tmp_path):
    machine = machine_of(probe((SOURCE / "pcie16.txt").read_text()), tmp_path)

    first, bridged, same_node, _, other_node = machine.gpus[:5]
    assert (first.memory, first.allocatable, first.minor) == (40 * GIB, 39 * GIB, 4)
    assert [machine.links[first.uuid][g.uuid] for g in (bridged, same_node, other_node)] == [1250, 20, 10]


def test_a_gpu_whose_memory_is_a_numa_node_says_which(probe):
    devices = probe(gpu(0, numa=0, extra="memory_node=4"), gpu(1, numa=1)).inventory.devices
    assert [(devices[i].near_nodes, devices[i].memory_node) for i in (0, 1)] == [((0,), 4), ((1,), None)]


def test_gpus_behind_nvswitch_count_as_linked(probe, tmp_path):
    machine = machine_of(probe((SOURCE / "dgx8.txt").read_text()), tmp_path)
    assert sorted(machine.links[machine.gpus[0].uuid].values()) == [1810] * 4 + [1820] * 3


def test_an_old_driver_without_the_newer_calls_still_works(probe):
    source = probe(
        gpu(0), "fail call=nvmlDeviceGetMemoryInfo_v2 code=13", "fail call=nvmlDeviceGetMigMode code=3"
    )
    assert (source.inventory.devices[0].memory, source.inventory.devices[0].mig) == (80 * GIB, False)


def test_each_process_counts_once_and_impossible_values_are_unknown(probe):
    source = probe(
        gpu(0),
        "proc gpu=0 pid=10 mem=1G sm=30 type=both",
        "proc gpu=0 pid=11 mem=na type=mps",
        "proc gpu=0 pid=12 mem=2G sm=250 type=graphics",
    )
    assert processes(source) == ({10: (GIB, 30), 11: (None, 0), 12: (2 * GIB, None)}, True)


def test_impossible_pids_are_dropped_and_flagged(probe):
    source = probe(gpu(0), *(f"proc gpu=0 pid={pid} mem=1G" for pid in (1184, 0, 4294967295)))
    assert processes(source) == ({1184: (GIB, 0)}, False)


def test_a_hanging_gpu_holds_up_no_other(probe, standin):
    source = probe(gpu(0), gpu(1), "delay call=* gpu=0 ms=600000")

    assert list(source.inventory.devices) == [1]
    first = eventually(lambda: source.readings.get(uuid(1)))
    eventually(lambda: source.readings[uuid(1)].taken > first.taken)
    standin.describe(gpu(0), gpu(1))
    eventually(lambda: source.inventory.complete and source.inventory.pcie_levels)


def test_a_hung_or_crashed_probe_is_replaced_and_the_inventory_is_kept(probe, standin):
    source = probe(gpu(0), timeout=2)
    [hung] = probes()
    eventually(lambda: source.readings)

    standin.also("delay call=* ms=600000")
    eventually(lambda: probes() and hung not in probes())
    assert list(source.inventory.devices) == [0]
    standin.also()
    os.kill(eventually(probes)[0], signal.SIGKILL)

    stale = source.readings[uuid(0)].taken
    standin.also("proc gpu=0 pid=7")
    eventually(lambda: source.readings[uuid(0)].taken > stale and source.readings[uuid(0)].processes)


def test_a_change_to_mig_mode_is_noticed(probe, standin):
    source = probe(gpu(0))
    standin.describe(gpu(0, extra="mig=1"))
    eventually(lambda: source.inventory.devices[0].mig)


def test_a_gpu_that_fails_every_call_is_faulted_whatever_the_code(probe, standin):
    source = probe(gpu(0), gpu(1))
    standin.also("lost gpu=0 code=999", "fail call=nvmlDeviceGetUtilizationRates gpu=1 code=999")
    eventually(lambda: uuid(0) in source.readings and "Unknown Error" in source.readings[uuid(0)].fault)
    assert (source.readings[uuid(1)].fault, source.readings[uuid(1)].values["memory_used_bytes"]) == ("", 0)


def test_a_slow_new_probe_takes_no_gpu_off_the_list(probe, standin):
    source = probe(gpu(0), gpu(1))
    first = source.inventory
    standin.also("delay call=nvmlDeviceGetHandleByIndex ms=600000")
    os.kill(probes()[0], signal.SIGKILL)
    eventually(lambda: source.inventory is not first)
    assert source.inventory == first


def test_a_probe_that_reads_some_gpus_is_replaced_only_by_one_that_reads_more(probe, standin, monkeypatch):
    source = probe(gpu(0), gpu(1), timeout=1.5)
    [first] = probes()
    healthy = standin.path.with_name("well.txt")
    healthy.write_text(standin.path.read_text())

    standin.also("lost gpu=1", "delay call=nvmlInit ms=600000")
    trials = set()
    eventually(lambda: trials.update(set(probes()) - {first}) or len(trials) >= 2)
    assert first in probes()

    # A new process finds the GPU healthy, as it would after a reset that invalidates the old handles.
    monkeypatch.setenv("NVML_STANDIN_FILE", str(healthy))
    eventually(lambda: first not in probes() and not source.readings[uuid(1)].fault)
