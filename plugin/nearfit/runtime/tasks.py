"""The task runner, which starts and stops every thread of a process."""

import contextlib
import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

log = logging.getLogger(__name__)

_EXIT_TIMEOUT = 0.25


class TaskRunner:
    """A task waits only through `sleep`, or on something that its `on_stop` callback interrupts."""

    def __init__(self) -> None:
        self._stopping = threading.Event()
        self._threads: list[threading.Thread] = []
        self._callbacks: list[Callable[[], object]] = []

    @property
    def is_running(self) -> bool:
        return not self._stopping.is_set()

    def start(self, name: str, work: Callable[[], object]) -> None:
        """Runs `work` on a thread of its own. An exception that escapes it ends the process."""
        thread = threading.Thread(target=work, name=name, daemon=True)
        thread.start()
        self._threads.append(thread)

    def start_loop(self, name: str, work: Coroutine[None, None, None]) -> None:
        """Runs `work` on an event loop and a thread of its own, and cancels it when the runner stops."""
        # The NVML probe runs no event loop, and asyncio would add to its memory and its start time.
        import asyncio

        runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        loop = runner.get_loop()
        task = loop.create_task(work)

        def run() -> None:
            with runner, contextlib.suppress(asyncio.CancelledError):
                loop.run_until_complete(task)

        self.on_stop(lambda: task.done() or loop.call_soon_threadsafe(task.cancel))
        self.start(name, run)

    def every(self, name: str, seconds: float, step: Callable[[], object]) -> None:
        """Runs `step` after each pause. A step that fails is logged, and the next one still runs."""

        def repeat() -> None:
            while self.sleep(seconds):
                try:
                    step()
                except Exception:
                    log.exception("the task %r failed, and will run again", name)

        self.start(name, repeat)

    def pool(self, name: str, workers: int = 1) -> ThreadPoolExecutor:
        """An executor whose queued work is cancelled when the runner stops."""
        pool = ThreadPoolExecutor(workers, name)
        self.on_stop(lambda: pool.shutdown(wait=False, cancel_futures=True))
        return pool

    def sleep(self, seconds: float) -> bool:
        """Returns False as soon as the runner stops."""
        return not self._stopping.wait(seconds)

    def on_stop(self, callback: Callable[[], object]) -> None:
        self._callbacks.append(callback)

    def stop(self, timeout: float = 5) -> list[str]:
        """Returns the names of the threads that have not ended within `timeout` seconds."""
        self._stopping.set()
        while self._callbacks:
            self._callbacks.pop()()
        deadline = time.monotonic() + timeout
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
        return [thread.name for thread in self._threads if thread.is_alive()]

    def exit(self, status: int = 0) -> NoReturn:
        """Ends the process even if a thread is stuck on a disk. Every write is safe to cut short."""
        # A signal may have interrupted this thread while it held a lock that stopping needs.
        stopper = threading.Thread(target=self.stop, name="stopping", daemon=True)
        try:
            stopper.start()
            stopper.join(_EXIT_TIMEOUT)
        finally:
            os._exit(status)

    def exit_on_signals(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self.exit())
