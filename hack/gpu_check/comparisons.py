"""The figures that must agree in each stage. Each is the median of the samples, or a rate over them."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from hack.gpu_check import smi
from hack.gpu_check.exporter import Scrape
from hack.gpu_check.loads import Load
from hack.gpu_check.report import Report, median
from nearfit.exporter.usage import Usage
from nearfit.host.gpus import UNSUPPORTED, Process, Reading
from nearfit.model.units import MIB, GpuUuid

_PERCENT = 0.01
# In one published capture, the driver gave 19 of a busy process's points to one that only held memory.
_SHARE_ALLOWED = 25
_PROFILED = ("GR_ENGINE_ACTIVE", "PIPE_TENSOR_ACTIVE", "DRAM_ACTIVE", "PCIE_TX_BYTES", "PCIE_RX_BYTES")


class Sample(NamedTuple):
    device: dict[str, float | None]
    processes: dict[int, float | None]
    """This field and the one before it come from nvidia-smi."""
    ours: Scrape


def _theirs(samples: Sequence[Sample], field: str) -> float | None:
    return median(sample.device[field] for sample in samples)


def _ours(samples: Sequence[Sample], name: str, pod: str = "", scale: float = 1) -> float | None:
    return median(sample.ours.get(name, pod, scale) for sample in samples)


def _rate(samples: Sequence[Sample], name: str, pods: Sequence[str] = ("",)) -> float | None:
    first, last = samples[0].ours, samples[-1].ours
    ends = [(first.get(name, pod), last.get(name, pod)) for pod in pods]
    seconds = last.sampled_at - first.sampled_at
    if seconds <= 0 or any(None in pair for pair in ends):
        return None
    return sum(after - before for before, after in ends) / seconds


def compare_device(report: Report, samples: Sequence[Sample]) -> None:
    for field, (name, scale, allowed) in smi.FIELDS.items():
        report.compare(field, _theirs(samples, field), _ours(samples, f"gpu_{name}", scale=scale), allowed)
    if samples[-1].ours.failing.get("energy") == UNSUPPORTED:
        report.skip("energy over time, W", "this GPU has no energy counter")
    else:
        watts = _theirs(samples, "power.draw")
        report.compare(
            "energy over time, W", watts, _rate(samples, "gpu_energy_joules_total"), (watts or 0) / 5
        )


def compare_profiling(report: Report, samples: Sequence[Sample]) -> None:
    if samples[-1].ours.failing.get("profiling") == UNSUPPORTED:
        report.skip("profiling values", "they need Hopper or newer, and permission to profile")
        return
    values = {name: _ours(samples, f"DCGM_FI_PROF_{name}") for name in _PROFILED}
    report.compare("profiling values given", len(values), sum(v is not None for v in values.values()))
    engine = _ours(samples, "DCGM_FI_PROF_GR_ENGINE_ACTIVE", scale=_PERCENT)
    report.compare("profiled engine activity, %", _theirs(samples, "utilization.gpu"), engine, 15)


def compare_pods(report: Report, samples: Sequence[Sample], loads: Mapping[str, Load]) -> None:
    """The busy processes do the same work, so each should get an equal part of the GPU's utilization."""
    if any(load.listed_pid is None for load in loads.values()):
        report.skip("each process's figures", "the driver's list does not tell the processes apart")
        return
    for pod, load in loads.items():
        listed = median(sample.processes.get(load.listed_pid) for sample in samples)
        ours = _ours(samples, "container_gpu_memory_used_bytes", pod, MIB)
        report.compare(f"{pod}: memory, MiB", listed, ours, 2)
    if samples[-1].ours.failing.get("process_utilization") == UNSUPPORTED:
        report.skip("each process's utilization", "this GPU does not give it")
        return
    busy, total = [pod for pod in loads if pod != "idle"], _theirs(samples, "utilization.gpu")
    for pod in loads:
        ours = _ours(samples, "container_gpu_utilization_ratio", pod, _PERCENT)
        expected = total and total / len(busy) if pod in busy else 0
        report.compare(f"{pod}: utilization, %", expected, ours, _SHARE_ALLOWED)
    if busy:
        zeros = sum(not s.ours.get("container_gpu_utilization_ratio", pod) for s in samples for pod in busy)
        report.compare("times that a busy process read 0", 0, zeros)
        rate = _rate(samples, "container_gpu_busy_seconds_total", list(loads))
        report.compare("all busy time over time, %", total, rate and rate / _PERCENT, 15)


def compare_pids(report: Report, load: Load) -> None:
    """Checks that the driver's PID leads to the right entry in /proc, which the simulated pods skip."""
    what = "attribution through /proc"
    if load.listed_pid is None:
        report.skip(what, "the driver does not list the process")
    elif load.listed_pid != load.child.pid:
        report.skip(what, "the driver gives the PIDs of another namespace")
    else:
        usage, processes = Usage(Path("/proc"), 1), (Process(load.listed_pid, None, None),)
        usage.observe(Reading(GpuUuid(""), time.monotonic(), processes=processes))
        [use] = usage.latest.values()
        report.compare(what, 1, len(use.by_owner))
