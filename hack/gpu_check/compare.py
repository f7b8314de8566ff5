"""Compares nearfit's figures with nvidia-smi's under its own CUDA processes, and tries the driver's cap."""

import contextlib
import os
import platform
import shutil
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import TextIO

import click
import pynvml

from hack.gpu_check import comparisons, smi
from hack.gpu_check.cap import check_cap
from hack.gpu_check.comparisons import Sample
from hack.gpu_check.exporter import Exporter
from hack.gpu_check.loads import Load, Loads
from hack.gpu_check.recording import Recorder
from hack.gpu_check.report import Report
from nearfit import __version__
from nearfit.host.nvml.calls import identity
from nearfit.host.nvml.calls.errors import Error
from nearfit.host.nvml.calls.processes import read_processes
from nearfit.host.nvml.calls.telemetry import Telemetry
from nearfit.model.errors import NearfitError
from nearfit.runtime.tasks import TaskRunner

_DIFFERS, _UNFINISHED = 1, 2
# These are each stage's processes, with their memory in MiB. The idle one runs in every stage.
_STAGES = {
    "An idle process": {"idle": 512},
    "One busy process": {"busy": 1024},
    "Two busy processes": {"first": 256, "second": 768},
}


class Check:
    def __init__(self, report: Report, replies: TextIO, index: int, stack: contextlib.ExitStack) -> None:
        self._uuid, name, driver = smi.identify(index)
        source = "stand-in" if "NVML_STANDIN_FILE" in os.environ else "driver"
        about = {"source": source, "gpu": name, "driver": driver, "nearfit": __version__}
        about |= {"kernel": platform.release(), "machine": platform.machine()}
        report.say(", ".join(f"{key}: {value}" for key, value in about.items()))
        report.say(f"Python {platform.python_version()}, user {os.geteuid()}")
        if others := smi.processes(self._uuid):
            report.say(f"Other processes on this GPU, which may make figures differ: {len(others)}")
        self._report, self._recorder = report, Recorder(replies, **about)
        with self._recorder.step("identify", uuid=self._uuid):
            identity.start("")
            index = pynvml.nvmlDeviceGetIndex(pynvml.nvmlDeviceGetHandleByUUID(self._uuid))
            self._handle, self._device = identity.identify(index)
        self._telemetry = Telemetry(self._handle, 1, profiling=True)
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        self._exporter = Exporter(self._uuid, root, Path(replies.name).with_name("exporter.log"))
        stack.callback(self._exporter.process.child.kill)
        self._loads = Loads(self._uuid)
        stack.callback(self._loads.kill_all)

    def run(self, seconds: int, cgroup_root: Path) -> None:
        self._exporter.process.url()
        loads: dict[str, Load] = {}
        for title, sizes in _STAGES.items():
            self._report.heading(title)
            for pod, mib in sizes.items():
                load = loads[pod] = self._loads.start(mib, "idle" if pod == "idle" else "busy")
                if load.listed_pid is not None:
                    self._exporter.add_pod(pod, load.listed_pid)
            # The exporter must see the processes, and take enough samples for their means to be reliable.
            time.sleep(max(3, seconds / 3))
            samples = [self._sample(title) for _ in range(seconds if len(loads) > 1 else 3)]
            if "busy" in loads:
                comparisons.compare_device(self._report, samples)
                comparisons.compare_pids(self._report, loads["busy"])
            comparisons.compare_profiling(self._report, samples)
            comparisons.compare_pods(self._report, samples, loads)
            for pod in loads.keys() - {"idle"}:
                loads.pop(pod).child.communicate()
        loads["idle"].child.communicate()
        self._report.heading("The driver's cap")
        check_cap(self._report, self._recorder, self._loads, self._handle, cgroup_root)
        failing = ", ".join(f"{query} ({why})" for query, why in samples[-1].ours.failing.items())
        self._report.say(f"\nQueries that gave nothing: {failing or 'none'}")

    def _sample(self, stage: str) -> Sample:
        due = time.monotonic() + 1
        sample = Sample(smi.device(self._uuid), smi.processes(self._uuid), self._exporter.scrape())
        # These are the calls that the exporter's probe makes for each sample.
        with self._recorder.step("sample", stage=stage, device=sample.device, processes=sample.processes):
            self._telemetry.read()
            read_processes(self._handle, self._device.memory, 1, {})
        time.sleep(max(0, due - time.monotonic()))
        return sample


@click.command(help=__doc__, context_settings={"show_default": True, "help_option_names": ["-h", "--help"]})
@click.option("--gpu", type=click.IntRange(0), default=0, help="nvidia-smi's index of an idle GPU.")
@click.option("--seconds", type=click.IntRange(5, 60), default=30, help="Samples in each busy stage.")
@click.option("--timeout", type=click.IntRange(1), default=270, help="Give up after this many seconds.")
@click.option("--cgroup-root", type=Path, default="/sys/fs/cgroup", help="Where to make a cgroup to cap.")
@click.option("--output", type=Path, default="gpu-check-results", help="The directory for the results.")
def main(gpu: int, seconds: int, timeout: int, cgroup_root: Path, output: Path) -> None:
    if not shutil.which("nvidia-smi"):
        print("nvidia-smi is not on the PATH. Run the kit on a machine with an NVIDIA GPU.", file=sys.stderr)
        sys.exit(_UNFINISHED)
    try:
        output.mkdir(parents=True, exist_ok=True)
        report, replies = Report((output / "report.txt").open("w")), (output / "nvml.jsonl").open("w")
    except OSError as error:
        raise click.BadParameter(f"{error}. Name a writable directory.", param_hint="--output") from None
    stack, outcome = contextlib.ExitStack(), [f"it was not done in {timeout} s. The driver may be hanging."]

    def run() -> None:
        try:
            Check(report, replies, gpu, stack).run(seconds, cgroup_root.absolute())
            outcome.append("")
        except (NearfitError, OSError) as error:
            outcome.append(str(error))
        except Error as error:
            outcome.append(f"NVML says: {error}")
        except Exception:
            outcome.append(traceback.format_exc())

    # Any call into the driver can hang, so the check runs on a thread that the process can exit without.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    (tasks := TaskRunner()).start("check", run)
    try:
        tasks.stop(timeout)
        stopped = outcome[-1]
    except KeyboardInterrupt:
        stopped = "it was interrupted."
    stack.close()
    if stopped:
        report.say(f"\nThe check stopped: {stopped}")
    counts = report.verdicts
    report.say(f"{counts['ok']} ok, {counts['DIFFERS']} differ, {counts['skipped']} skipped.")
    print(f"The report and NVML's replies are in {output}.", flush=True)
    os._exit(_UNFINISHED if stopped else _DIFFERS if counts["DIFFERS"] else 0)


if __name__ == "__main__":
    main(prog_name="gpu-check")
