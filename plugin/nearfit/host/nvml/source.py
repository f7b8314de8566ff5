"""Keeps a probe process running, and replaces one that has died, hung or lost a GPU."""

import contextlib
import logging
import os
import select
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO

import msgspec
from prometheus_client import CollectorRegistry, Counter

from nearfit.host.gpus import Caps, Device, DeviceInventory, GpuSource, Reading
from nearfit.host.nvml.library import find_library
from nearfit.host.nvml.messages import (
    TRIAL_STATUS,
    Driver,
    Message,
    NoDriver,
    ProbeConfig,
    Topology,
    Unreadable,
    XidEvents,
)
from nearfit.runtime.metrics import DurationHistogram
from nearfit.runtime.tasks import TaskRunner

log = logging.getLogger(__name__)

_LONGEST_PAUSE = 60.0
_INVENTORY_TIMEOUT = 3.0
_decode = msgspec.json.Decoder(Message).decode


class NvmlGpus(GpuSource):
    def __init__(
        self,
        interval: float,
        timeout: float = 60.0,
        *,
        profiling: bool = False,
        roots: Sequence[Path] = (),
        registry: CollectorRegistry | None = None,
    ) -> None:
        """A probe may be replaced when a GPU has given no good reading for `patience` seconds."""
        super().__init__(interval)
        self._timeout = timeout + interval
        self._profiling, self._roots = profiling, roots
        self._starts = Counter(
            "nearfit_nvml_starts", "Times that the NVML process was started.", registry=registry
        )
        self._sample_times = DurationHistogram(
            "nearfit_nvml_sample_duration_seconds",
            "How long the driver took to return each sample of a GPU.",
            registry=registry,
        )
        self._child: subprocess.Popen[bytes] | None = None
        self._trial: subprocess.Popen[bytes] | None = None
        self._next_trial = 0.0
        self._abandoned: subprocess.Popen[bytes] | None = None

    def start(self, tasks: TaskRunner) -> None:
        self._tasks = tasks
        tasks.on_stop(self._kill_probe)
        tasks.start("nvml", self._supervise)

    def _kill_probe(self) -> None:
        if self._child:
            self._child.kill()

    def _supervise(self) -> None:
        pause = 0.5
        while self._tasks.is_running:
            began = time.monotonic()
            try:
                self._run_probe()
            except OSError as error:
                self._publish(DeviceInventory(error=f"the NVML probe did not start: {error}"))
            except Exception:
                log.exception("the NVML probe's reader failed")
            pause = 1.0 if time.monotonic() - began > self._timeout else min(2 * pause, _LONGEST_PAUSE)
            self._tasks.sleep(pause)

    def _run_probe(self) -> None:
        self._child = child = self._spawn(trial=False)
        self._starts.inc()
        assert child.stdin and child.stdout
        try:
            with child.stdin, child.stdout:
                self._listen(child.stdin, child.stdout)
        finally:
            child.kill()
            try:
                child.wait(timeout=1)
            except subprocess.TimeoutExpired:
                self._abandoned = child

    def _should_replace(self, good: int) -> bool:
        """A probe that still reads some GPUs stays until a trial shows that a new one would read more."""
        # A process that is stuck in the driver may survive SIGKILL, so at most one is left behind.
        if self._abandoned and self._abandoned.poll() is None:
            return False
        if not good:
            return True
        now, trial = time.monotonic(), self._trial
        if trial and (trial.poll() is not None or now >= self._next_trial):
            self._trial, self._abandoned = None, trial
            trial.kill()
            for pipe in filter(None, (trial.stdin, trial.stdout)):
                pipe.close()
            return (trial.returncode or 0) - TRIAL_STATUS > good
        if not trial and now >= self._next_trial:
            self._trial, self._next_trial = self._spawn(trial=True), now + self._timeout
        return False

    def _listen(self, stdin: IO[bytes], output: IO[bytes]) -> None:
        """Reads the probe's messages until it ends or must be replaced.

        The previous inventory is kept until this probe's is complete, so that the device lists do not flap.
        """
        inventory, mapped, shown = DeviceInventory(), False, None
        began = counted = time.monotonic()
        sent_caps: Caps | None = None
        last_good: dict[int, float] = {}
        for message in _messages(output):
            now = time.monotonic()
            if (wanted := self.wanted_caps) is not sent_caps:
                sent_caps = wanted
                with contextlib.suppress(BrokenPipeError):
                    stdin.write(msgspec.json.encode(wanted) + b"\n")
            match message:
                case XidEvents(xids):
                    raised = {xid: self.xids.get(xid, 0) + count for xid, count in xids}
                    self.xids = {xid: n for xid, n in self.xids.items() if xid not in raised} | raised
                case NoDriver(reason):
                    self._publish(DeviceInventory(error=reason))
                    return
                case Reading():
                    self._record(message)
                    if not message.fault:
                        self._sample_times.observe(message.took)
                        last_good |= {i: now for i, d in inventory.devices.items() if d.uuid == message.uuid}
                case Driver(version, count, excluded):
                    inventory, counted = DeviceInventory(count, driver=version, excluded=excluded), now
                case Device() | Unreadable() | Topology():
                    inventory, mapped = _updated(inventory, message), mapped or isinstance(message, Topology)
            ready = (inventory.complete and mapped) or now - counted > _INVENTORY_TIMEOUT
            if inventory.count is not None and ready and inventory is not shown:
                self._publish(_merged(self.inventory, shown := inventory))
            good = sum(
                now - last_good.get(index, began) <= self._timeout for index in range(inventory.count or 0)
            )
            # NVML counts the GPUs once, so only a new process sees one that has come back.
            stuck = now - began > self._timeout and (good != inventory.count or self.expects_more)
            if stuck and self._should_replace(good):
                log.warning(
                    "a GPU has been missing or unreadable for %.0f s; restarting the NVML probe",
                    self._timeout,
                )
                return
            if not self._tasks.is_running:
                return
        if self._tasks.is_running:
            log.warning("the NVML probe ended; starting another")
            self.settled.set()

    def _spawn(self, *, trial: bool) -> subprocess.Popen[bytes]:
        # The library is looked up each time, because the driver may be installed after nearfit starts.
        config = ProbeConfig(self.interval, self._profiling, str(find_library(self._roots) or ""), trial)
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "nearfit.host.nvml.probe", msgspec.json.encode(config)],
            # By default each GPU's thread would get a heap of its own, which never shrinks.
            env={"MALLOC_ARENA_MAX": "1", **os.environ},
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )


def _merged(old: DeviceInventory, new: DeviceInventory) -> DeviceInventory:
    """Keeps the old probe's description of each GPU that the new probe has not reached yet."""
    if old.count != new.count:
        return new
    known = {device.uuid for device in new.devices.values()}
    pending = set(range(new.count or 0)) - new.devices.keys() - new.unreadable.keys()
    return replace(
        new,
        devices={i: d for i, d in old.devices.items() if i in pending and d.uuid not in known}
        | {**new.devices},
        unreadable={i: why for i, why in old.unreadable.items() if i in pending} | {**new.unreadable},
        pcie_levels={**old.pcie_levels, **new.pcie_levels},
    )


def _updated(inventory: DeviceInventory, message: Device | Unreadable | Topology) -> DeviceInventory:
    if isinstance(message, Topology):
        return replace(inventory, pcie_levels={(a, b): level for a, b, level in message.levels})
    devices = {index: device for index, device in inventory.devices.items() if index != message.index}
    unreadable = {index: reason for index, reason in inventory.unreadable.items() if index != message.index}
    if isinstance(message, Device):
        devices[message.index] = message
    else:
        unreadable[message.index] = message.reason
    return replace(inventory, devices=devices, unreadable=unreadable)


def _messages(output: IO[bytes]) -> Iterator[Message | None]:
    """Yields the probe's messages, and None after each silent second so that the caller can time out."""
    pending = b""
    poller = select.poll()
    poller.register(output, select.POLLIN)
    while True:
        if not poller.poll(1000):
            yield None
            continue
        chunk = os.read(output.fileno(), 1 << 20)
        if not chunk:
            return
        *lines, pending = (pending + chunk).split(b"\n")
        for line in lines:
            try:
                yield _decode(line)
            except msgspec.DecodeError:
                log.debug("NVML printed: %r", line[:200])
