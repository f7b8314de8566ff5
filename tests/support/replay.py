"""Runs a recording from the GPU check through the real pynvml and nearfit's own calls, with no driver."""

import json
from types import SimpleNamespace
from unittest import mock

import pynvml

from hack.gpu_check import smi
from hack.gpu_check.recording import FORMAT, Player
from hack.gpu_check.report import median
from nearfit.host.gpus import FAILED, IMPOSSIBLE
from nearfit.host.nvml.calls import identity, telemetry
from nearfit.host.nvml.calls.caps import MemoryCapper
from nearfit.host.nvml.calls.processes import read_processes
from nearfit.model.units import MIB


def load(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def replay(recording):
    """What nearfit reads, with nvidia-smi's figures from the same moments."""
    header, first, *steps = recording
    assert header["format"] == FORMAT
    player = Player()
    with player.step(first):
        driver = identity.start("")
        handle, device = identity.identify(
            pynvml.nvmlDeviceGetIndex(pynvml.nvmlDeviceGetHandleByUUID(first["uuid"]))
        )
    found = SimpleNamespace(driver=driver.version, device=device, stages={}, cap=None)
    reader = telemetry.Telemetry(handle, 1, profiling=True)
    for step in steps:
        clock = SimpleNamespace(monotonic=lambda at=step["at"]: at)
        with player.step(step), mock.patch.object(telemetry, "time", clock):
            if step["step"] == "sample":
                values, failures = reader.read()
                processes = {p.pid: p for p in read_processes(handle, device.memory, 1, failures) or ()}
                values["memory_total_bytes"] = device.memory
                sample = SimpleNamespace(values=values, failures=failures, processes=processes, theirs=step)
                found.stages.setdefault(step["stage"], []).append(sample)
            elif step["step"] == "set cap":
                found.cap = MemoryCapper(handle).apply({"/cgroup": step["bytes"]}, {}).get("/cgroup")
    return found


def disagreements(found):
    """With nvidia-smi, by stage. A query that failed or gave an impossible value counts too."""
    wrong = set()
    for stage, samples in found.stages.items():
        rows = {
            field: (
                [s.theirs["device"][field] for s in samples],
                [s.values.get(name) for s in samples],
                *rest,
            )
            for field, (name, *rest) in smi.FIELDS.items()
        }
        for pid in samples[-1].theirs["processes"]:
            ours = [getattr(s.processes.get(int(pid)), "memory", None) for s in samples]
            rows[f"memory of {pid}"] = [s.theirs["processes"].get(pid) for s in samples], ours, MIB, 2
        if not any("process_utilization" in s.failures for s in samples):
            busy = [sum(p.busy for p in s.processes.values()) for s in samples]
            rows["processes' utilization"] = rows["utilization.gpu"][0], busy, 1, 25
        for what, (theirs, ours, scale, allowed) in rows.items():
            expected, got = median(theirs), median(ours)
            if expected is not None and (got is None or abs(expected - got / scale) > allowed):
                wrong.add((stage, what))
        wrong |= {(stage, q) for s in samples for q, why in s.failures.items() if why in (FAILED, IMPOSSIBLE)}
    return wrong
