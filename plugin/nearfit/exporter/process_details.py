"""Reads the name, user, host memory and CPU use of GPU processes, for `nearfit top`."""

import contextlib
import time
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING

import msgspec

from nearfit.config.host import HostSettings
from nearfit.host.procfs import process_name
from nearfit.host.root import HostRoot
from nearfit.runtime.tasks import TaskRunner

if TYPE_CHECKING:
    import psutil

WORKERS = 8
# An inspection waits twice, and `nearfit top` gives up on the socket after 3 s.
_LONGEST_WAIT = 0.75
# The kernel counts CPU time in ticks of 10 ms, so this measures it to within 4% of a core.
_CPU_INTERVAL = 0.25
_LONGEST_PASSWD = 1 << 20
_PASSWD = "/etc/passwd"

_Calls = dict[Hashable, Callable[[], None]]


class ProcessDetails(msgspec.Struct):
    user: str
    """The name that the host has for the process's real UID, or else that UID."""
    resident_bytes: int
    cpu_percent: float | None
    """100 stands for one core."""


class _Workers:
    """Runs calls that may never return, on a fixed number of threads.

    The threads of a ThreadPoolExecutor would keep `nearfit top` from exiting while a call hangs.
    """

    def __init__(self, tasks: TaskRunner) -> None:
        self._queue = SimpleQueue[tuple[Future[None], Callable[[], None]] | None]()
        self._hung: dict[Hashable, Future[None]] = {}
        for _ in range(WORKERS):
            tasks.on_stop(partial(self._queue.put, None))
            tasks.start("process details", self._work)

    def run(self, calls: _Calls) -> None:
        """Waits a bounded time. A key whose last call still hangs is skipped, so it holds only one thread."""
        self._hung = {key: future for key, future in self._hung.items() if not future.done()}
        if len(self._hung) == WORKERS:
            return
        futures = {key: Future[None]() for key in calls if key not in self._hung}
        for key, future in futures.items():
            self._queue.put((future, calls[key]))
        wait(futures.values(), _LONGEST_WAIT)
        self._hung |= {
            key: future for key, future in futures.items() if not future.cancel() and not future.done()
        }

    def _work(self) -> None:
        for future, call in iter(self._queue.get, None):
            if future.set_running_or_notify_cancel():
                # A process may end or change under any read. What was not read is then left out.
                with contextlib.suppress(Exception):
                    call()
                future.set_result(None)


@dataclass
class _Inspection:
    """What has been read of one process so far. A worker fills it in."""

    pid: int
    process: "psutil.Process | None" = None
    uid: int = 0
    resident_bytes: int = 0
    cpu_percent: float | None = None


class ProcessInspector:
    """Reads nothing, starts no thread and does not import psutil until it is asked. It is not thread-safe."""

    def __init__(self, settings: HostSettings, tasks: TaskRunner) -> None:
        self._proc_root, self._host_root, self._tasks = (
            settings.proc_root,
            HostRoot(settings.host_root),
            tasks,
        )
        self._workers: _Workers | None = None

    def inspect(self, pids: Iterable[int]) -> tuple[dict[int, str], dict[int, ProcessDetails]]:
        """Returns the names and the details by PID. A process that has ended or hangs may lack either."""
        inspections = [_Inspection(pid) for pid in pids]
        if not inspections:
            return {}, {}
        import psutil

        psutil.PROCFS_PATH = str(self._proc_root)
        workers = self._workers = self._workers or _Workers(self._tasks)
        names: dict[int, str] = {}
        users: dict[str, str] = {}

        def read_name(pid: int) -> None:
            names[pid] = process_name(self._proc_root, pid)

        def read(inspection: _Inspection) -> None:
            process = psutil.Process(inspection.pid)
            inspection.uid, inspection.resident_bytes = process.uids().real, process.memory_info().rss
            process.cpu_percent()
            inspection.process = process

        # A name has a call of its own, because it can often be read while the process's other files hang.
        calls: _Calls = {("name", each.pid): partial(read_name, each.pid) for each in inspections}
        workers.run(calls | {each.pid: partial(read, each) for each in inspections})
        readable = [each for each in inspections if each.process]
        if readable:
            time.sleep(_CPU_INTERVAL)
            calls = {_PASSWD: lambda: users.update(self._host_users())}
            workers.run(calls | {each.pid: partial(_read_cpu, each) for each in readable})
        details = {
            each.pid: ProcessDetails(
                users.get(str(each.uid), str(each.uid)), each.resident_bytes, each.cpu_percent
            )
            for each in readable
        }
        # A call that has hung may still add a name.
        return names.copy(), details

    def _host_users(self) -> dict[str, str]:
        """Returns the names by UID. psutil's `username` would look them up in our own container's image."""
        with self._host_root.path(_PASSWD).open(errors="replace") as file:
            entries = [line.split(":") for line in file.readlines(_LONGEST_PASSWD)]
        # As in the C library, the first entry for a UID counts.
        return {uid: name for name, _, uid, *_ in reversed([entry for entry in entries if entry[2:]])}


def _read_cpu(inspection: _Inspection) -> None:
    assert inspection.process
    inspection.cpu_percent = inspection.process.cpu_percent()
