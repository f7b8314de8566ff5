"""The probe process. Each GPU has its own thread, so a GPU that hangs or fails does not affect the others."""

import contextlib
import os
import queue
import sys
import threading
import time
import traceback
from functools import partial
from itertools import combinations

import msgspec

from nearfit.host.gpus import FAILED, Caps, Device, Reading
from nearfit.host.nvml.calls import identity
from nearfit.host.nvml.calls.caps import MemoryCapper
from nearfit.host.nvml.calls.errors import Error, Handle, is_lost
from nearfit.host.nvml.calls.events import Events
from nearfit.host.nvml.calls.processes import read_processes
from nearfit.host.nvml.calls.telemetry import Telemetry
from nearfit.host.nvml.messages import (
    TRIAL_STATUS,
    Message,
    NoDriver,
    ProbeConfig,
    Topology,
    Unreadable,
    XidEvents,
)
from nearfit.runtime.tasks import TaskRunner

_SHORTEST_WINDOW = 1.0
_LONGEST_RETRY = 5.0
_WAIT_FOR_OTHERS = 2.0
_LOCK_TIMEOUT = 0.01
_TRIAL_SECONDS = 10
_FAILURES_FOR_FAULT = 3


class _Probe:
    def __init__(self, config: ProbeConfig, tasks: TaskRunner) -> None:
        self._tasks = tasks
        self.wanted_caps: Caps = {}
        self._library, self._interval, self._profiling = config.library, config.interval, config.profiling
        self._output, self._sampling = threading.Lock(), threading.Lock()
        self._found: queue.SimpleQueue[tuple[int, Handle | None]] = queue.SimpleQueue()

    def _send(self, message: Message) -> None:
        with self._output:
            try:
                sys.stdout.buffer.write(msgspec.json.encode(message) + b"\n")
                sys.stdout.buffer.flush()
            except BrokenPipeError:
                os._exit(0)

    def run(self) -> None:
        try:
            driver = identity.start(self._library)
        except (Error, identity.Unloadable) as error:
            self._send(NoDriver(f"NVML did not start: {error}"))
            os._exit(1)
        self._send(driver)
        events = Events()
        self._tasks.start("xids", partial(self._forward_xids, events))
        for index in range(driver.count):
            self._tasks.start(f"GPU {index}", partial(self._watch_gpu, index, events))
        self._map_topology(driver.count)

    def _map_topology(self, count: int) -> None:
        """Sends the PCIe topology once every GPU has answered or timed out, and again after each late one."""
        tried: dict[int, Handle | None] = {}
        while True:
            try:
                while len(tried) < count or not self._found.empty():
                    tried.update([self._found.get(timeout=_WAIT_FOR_OTHERS)])
            except queue.Empty:
                pass
            pairs = combinations(sorted(index for index, handle in tried.items() if handle), 2)
            levels = [(a, b, identity.pcie_level(tried[a], tried[b])) for a, b in pairs]
            self._send(Topology([(a, b, level) for a, b, level in levels if level is not None]))
            tried.update([self._found.get()])

    def _watch_gpu(self, index: int, events: Events) -> None:
        reported = ""
        while True:
            try:
                handle, device = identity.identify(index)
                xid_failure = events.add(handle, device.uuid)
            except Error as error:
                if reported != (reason := f"NVML says: {error}"):
                    self._send(Unreadable(index, reason))
                    self._found.put((index, None))
                    reported = reason
                time.sleep(min(self._interval, _LONGEST_RETRY))
            else:
                self._send(device)
                self._found.put((index, handle))
                reported = ""
                self._sample(handle, device, events, xid_failure)

    def _forward_xids(self, events: Events) -> None:
        for burst in events.bursts():
            self._send(XidEvents(list(burst.items())))

    def _sample(self, handle: Handle, device: Device, events: Events, xid_failure: str) -> None:
        """Samples the GPU until it enters or leaves MIG mode."""
        telemetry, capper = Telemetry(handle, self._interval, profiling=self._profiling), MemoryCapper(handle)
        window, misses = max(self._interval, _SHORTEST_WINDOW), 0
        while True:
            # Sampling one GPU at a time costs less CPU than competing for the GIL. The wait is short, so that
            # a hung GPU cannot block the others.
            has_lock = self._sampling.acquire(timeout=_LOCK_TIMEOUT)
            try:
                # The time is taken first, so that a reading that returns from a long hang counts as old.
                taken = time.monotonic()
                values, failures = telemetry.read()
                if xid_failure == FAILED:
                    xid_failure = events.add(handle, device.uuid)
                if why := xid_failure or events.failure:
                    failures["xids"] = why
                caps = capper.apply(self.wanted_caps.get(device.uuid, {}), failures)
                processes = read_processes(handle, device.memory, window, failures)
                took = time.monotonic() - taken
                self._send(Reading(device.uuid, taken, values, processes, failures, caps, took=took))
                misses = 0
            except Error as error:
                misses += 1
                # A reset may end the GPU's registration for Xid events.
                xid_failure = FAILED if is_lost(error) else xid_failure
                if is_lost(error) or misses >= _FAILURES_FOR_FAULT:
                    self._send(
                        Reading(
                            device.uuid, time.monotonic(), fault=f"NVML says: {error}", lost=is_lost(error)
                        )
                    )
            if has_lock:
                self._sampling.release()
            # Samples are aligned to the interval, so that the parent wakes once for all the GPUs.
            time.sleep(self._interval - time.monotonic() % self._interval)
            try:
                if identity.in_mig_mode(handle) != device.mig:
                    return
            except Error:
                continue


def _exit_on_crash(failure: threading.ExceptHookArgs) -> None:
    traceback.print_exception(failure.exc_value)
    os._exit(1)


def _trial(library: str) -> None:
    read = []

    def attempt(index: int) -> None:
        with contextlib.suppress(Error):
            Telemetry(identity.identify(index)[0], 1, profiling=False).read()
            read.append(index)

    with contextlib.suppress(Error, identity.Unloadable):
        attempts = TaskRunner()
        for index in range(identity.start(library).count):
            attempts.start(f"GPU {index}", partial(attempt, index))
        attempts.stop(_TRIAL_SECONDS)
    os._exit(TRIAL_STATUS + len(read))


def main() -> None:
    threading.excepthook = _exit_on_crash
    config = msgspec.json.decode(sys.argv[1], type=ProbeConfig)
    # Nothing stops this runner, since a thread that is inside the driver cannot be interrupted.
    tasks = TaskRunner()
    probe = _Probe(config, tasks)
    tasks.start("nvml", partial(_trial, config.library) if config.trial else probe.run)
    # The parent holds the other end of this pipe, so the loop ends even if the parent is killed.
    for line in sys.stdin.buffer:
        if line.endswith(b"\n"):
            probe.wanted_caps = msgspec.json.decode(line)
    os._exit(0)


if __name__ == "__main__":
    main()
