"""The child process. Each GPU has its own thread, so one that hangs or fails does so alone."""

import os
import queue
import sys
import threading
import time
import traceback
from itertools import combinations

import msgspec

from nearfit.host.gpus import Device, Reading
from nearfit.host.nvml import queries
from nearfit.host.nvml.messages import Message, NoDriver, Topology, Unreadable

_SHORTEST_WINDOW = 1.0
_LONGEST_RETRY = 5.0
_WAIT_FOR_OTHERS = 2.0
_FAILURES_FOR_FAULT = 3


class _Probe:
    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._output = threading.Lock()
        self._found: queue.SimpleQueue[tuple[int, queries.Handle | None]] = queue.SimpleQueue()

    def _send(self, message: Message) -> None:
        with self._output:
            try:
                sys.stdout.buffer.write(msgspec.json.encode(message) + b"\n")
                sys.stdout.buffer.flush()
            except BrokenPipeError:
                os._exit(0)

    def run(self) -> None:
        try:
            driver = queries.start()
        except queries.Error as error:
            self._send(NoDriver(f"NVML did not start: {error}"))
            os._exit(1)
        self._send(driver)
        for index in range(driver.count):
            threading.Thread(target=self._follow, args=(index,), daemon=True).start()
        self._map_topology(driver.count)

    def _map_topology(self, count: int) -> None:
        """Once every GPU has been tried or the rest seem hung, and again when one turns up later."""
        tried: dict[int, queries.Handle | None] = {}
        while True:
            try:
                while len(tried) < count or not self._found.empty():
                    tried.update([self._found.get(timeout=_WAIT_FOR_OTHERS)])
            except queue.Empty:
                pass
            pairs = combinations(sorted(index for index, handle in tried.items() if handle), 2)
            levels = [(a, b, queries.pcie_level(tried[a], tried[b])) for a, b in pairs]
            self._send(Topology([(a, b, level) for a, b, level in levels if level is not None]))
            tried.update([self._found.get()])

    def _follow(self, index: int) -> None:
        reported = ""
        while True:
            try:
                handle, device = queries.identify(index)
            except queries.Error as error:
                if reported != (reason := f"NVML says: {error}"):
                    self._send(Unreadable(index, reason))
                    self._found.put((index, None))
                    reported = reason
                time.sleep(min(self._interval, _LONGEST_RETRY))
            else:
                self._send(device)
                self._found.put((index, handle))
                reported = ""
                self._sample(handle, device)

    def _sample(self, handle: queries.Handle, device: Device) -> None:
        """Until the GPU enters or leaves MIG mode."""
        failures = 0
        while True:
            try:
                self._send(queries.read(handle, device, max(self._interval, _SHORTEST_WINDOW)))
                failures = 0
            except queries.Error as error:
                failures += 1
                if queries.is_lost(error) or failures >= _FAILURES_FOR_FAULT:
                    self._send(Reading(device.uuid, time.monotonic(), fault=f"NVML says: {error}"))
            time.sleep(self._interval)
            try:
                if queries.in_mig_mode(handle) != device.mig:
                    return
            except queries.Error:
                continue


def _die(failure: threading.ExceptHookArgs) -> None:
    traceback.print_exception(failure.exc_value)
    os._exit(1)


def main() -> None:
    threading.excepthook = _die
    threading.Thread(target=_Probe(float(sys.argv[1])).run, daemon=True).start()
    # The parent holds the other end, so this returns however the parent ends.
    sys.stdin.buffer.read()
    os._exit(0)


if __name__ == "__main__":
    main()
