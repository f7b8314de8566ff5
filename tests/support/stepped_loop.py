"""An event loop without threads, sockets or real time, so that a seed decides the order of everything."""

import asyncio
from types import SimpleNamespace
from typing import ClassVar


class SteppedLoop(asyncio.BaseEventLoop):
    """Work for an executor waits in `jobs` until the test runs it. Any exception reaches the test."""

    open: ClassVar[set] = set()

    def __init__(self, clock):
        super().__init__()
        self.open.add(self)
        self.time, self.jobs, self._errors, self._calls = clock, [], [], set()
        self._selector = SimpleNamespace(select=lambda timeout: ())
        self.set_task_factory(self._new_task)

    def _process_events(self, events):
        """There are no sockets to have events."""

    def _new_task(self, loop, work, **options):
        self._calls.add(task := asyncio.Task(work, loop=loop, **options))
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task):
        self._calls.discard(task)
        if not task.cancelled() and task.exception():
            self._errors.append(task.exception())

    def run_in_executor(self, executor, function, *args):
        self.jobs.append((executor, future := self.create_future(), lambda: function(*args)))
        return future

    def run_job(self, index):
        """The default executor's jobs run in any order. Any other executor has one thread."""
        if not self.jobs:
            return
        job = self.jobs[index % len(self.jobs)]
        if job[0] is not None:
            job = next(other for other in self.jobs if other[0] == job[0])
        self.jobs.remove(job)
        _, future, work = job
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)
        self._run_until_idle()

    def call(self, function, *args):
        async def run():
            return function(*args)

        return self.start(run()).result()

    def start(self, work):
        task = self.create_task(work)
        self._run_until_idle()
        return task

    def kill(self):
        self.open.discard(self)
        self.jobs.clear()
        for task in self._calls:
            task.cancel()
        self._run_until_idle()
        self.close()

    def _run_until_idle(self):
        def stop_if_idle():
            self.call_soon(stop_if_idle) if self._ready else self.stop()

        self.call_soon(stop_if_idle)
        self.run_forever()
        if self._errors:
            raise self._errors.pop(0)
