"""Compares the exporter's figures with nvidia-smi's, under a busy and an idle CUDA process."""

import argparse
import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from nearfit.cli.top import fetch_top
from tests.support.node import Node

MIB = 1 << 20
LOADS = {"busy": 1024, "idle": 512}
SAMPLES = 10

# nvidia-smi's field, our series, our units in one of its, and the difference allowed in its unit.
DEVICE = [
    ("memory.total", "gpu_memory_total_bytes", MIB, 1),
    ("memory.reserved", "gpu_memory_reserved_bytes", MIB, 2),
    ("memory.used", "gpu_memory_used_bytes", MIB, 16),
    ("memory.free", "gpu_memory_free_bytes", MIB, 16),
    ("utilization.gpu", "gpu_utilization_ratio", 0.01, 10),
    ("temperature.gpu", "gpu_temperature_celsius", 1, 2),
    ("power.draw", "gpu_power_watts", 1, 15),
    ("clocks.sm", "gpu_sm_clock_hertz", 1e6, 60),
    ("clocks.mem", "gpu_memory_clock_hertz", 1e6, 1),
]


def smi(*args):
    command = ["nvidia-smi", *args, "--format=csv,noheader,nounits"]
    result = subprocess.run(command, capture_output=True, text=True, check=False, timeout=60)
    if result.returncode:
        sys.exit(f"nvidia-smi failed: {result.stdout}{result.stderr}")
    return [[cell.strip() for cell in line.split(",")] for line in result.stdout.splitlines() if line]


def number(text):
    try:
        return float(text)
    except ValueError:
        return None


def middle(values):
    return None if None in values else statistics.median(values)


def start_load(stack, uuid, kind):
    command = [sys.executable, Path(__file__).with_name("load.py"), str(LOADS[kind]), kind]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    child = stack.enter_context(
        subprocess.Popen(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": uuid}, **pipes)
    )
    if child.stdout.readline() != b"ready\n":
        sys.exit("the CUDA process did not start")
    return child.pid


def device_rows(node, uuid):
    """Each comparison: what, nvidia-smi's figure, ours and the difference allowed."""
    fields = ",".join(field for field, *_ in DEVICE)
    theirs, ours, readings = [], [], []
    for _ in range(SAMPLES):
        theirs.append(list(map(number, smi(f"--id={uuid}", f"--query-gpu={fields}")[0])))
        ours.append([node.series(name, "uuid").get(uuid) for _, name, _, _ in DEVICE])
        readings.append((time.monotonic(), node.series("gpu_energy_joules_total", "uuid").get(uuid)))
        time.sleep(1)
    rows = {}
    for at, (field, _, scale, allowed) in enumerate(DEVICE):
        mine = middle([sample[at] for sample in ours])
        rows[field] = (middle([sample[at] for sample in theirs]), mine and mine / scale, allowed)
    (began, first), (ended, last) = readings[0], readings[-1]
    if first is not None and (watts := rows["power.draw"][0]):
        rows["energy over time, W"] = (watts, (last - first) / (ended - began), 0.2 * watts)
    return rows


def process_rows(node, state_dir, uuid, pids):
    listed = {
        int(pid): number(mib) for pid, mib in smi(f"--id={uuid}", "--query-compute-apps=pid,used_memory")
    }
    [frame] = [found for found in fetch_top(state_dir).frame.gpus if found.gpu.uuid == uuid]
    seen = {p.pid: p for p in [*(p for row in frame.rows for p in row.processes), *(frame.unresolved or ())]}
    rows = {"processes not attributed": (0, len(frame.unresolved or ()), 0)}
    for kind, pid in pids.items():
        if pid not in listed:
            rows[f"{kind} PID listed (needs the host's PID namespace)"] = (1, 0, 0)
            continue
        process = seen.get(pid)
        rows[f"{kind} process, MiB"] = (listed[pid], process and process.memory and process.memory / MIB, 2)
        rows[f"{kind} process, percent, as loaded"] = (100 * (kind == "busy"), process and process.busy, 20)
    used = node.series("container_gpu_memory_used_bytes", "uuid", "pod_uid", "container")
    total = sum(size for key, size in used.items() if key[0] == uuid) / MIB
    rows["sum over containers, MiB"] = (None if None in listed.values() else sum(listed.values()), total, 8)
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", default="0", help="the index of a GPU that nothing else is using")
    index = parser.parse_args().gpu
    if not shutil.which("nvidia-smi"):
        sys.exit(
            "nvidia-smi is not on the PATH. This check needs a machine with an NVIDIA GPU and its driver."
        )
    [[uuid, name, driver]] = smi(f"--id={index}", "--query-gpu=uuid,name,driver_version")
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
        flags = {
            "state-dir": directory,
            "kubelet-dir": directory,
            "sample-interval": "500ms",
            "dcgm-names": "true",
        }
        node = Node(flags, Path(directory, "log"), {}, "exporter")
        stack.callback(node.kill)
        pids = {kind: start_load(stack, uuid, kind) for kind in LOADS}
        time.sleep(5)
        rows = device_rows(node, uuid) | process_rows(node, Path(directory), uuid, pids)
        failing = node.series("gpu_query_failing", "uuid", "query", "reason")
    print(f"{name}, driver {driver}\n{'':52}{'nvidia-smi':>12}{'nearfit':>12}")
    wrong = 0
    for what, (theirs, ours, allowed) in rows.items():
        agree = theirs == ours if None in (theirs, ours) else abs(theirs - ours) <= allowed
        wrong += not agree
        cells = "".join(f"{'-' if value is None else f'{value:.1f}':>12}" for value in (theirs, ours))
        print(f"{what:52}{cells}  {'ok' if agree else 'DIFFERS'}")
    print(
        "Queries that gave nothing:",
        ", ".join(f"{q} ({why})" for u, q, why in failing if u == uuid) or "none",
    )
    sys.exit(1 if wrong else 0)


if __name__ == "__main__":
    main()
