import asyncio
import re
import threading
from pathlib import Path

import nearfit
from tests.support.waiting import eventually


def test_stopping_ends_every_kind_of_task_and_cancels_queued_work(tasks):
    release = threading.Event()
    tasks.start("sleeper", lambda: tasks.sleep(3600))
    tasks.every("hourly", 3600, list)
    tasks.start_loop("loop", asyncio.Event().wait())
    pool = tasks.pool("pool")
    running, queued = pool.submit(release.wait), pool.submit(list)
    eventually(running.running)

    assert tasks.stop(30) == []
    release.set()
    assert queued.cancelled() and running.result(30)


def test_a_thread_that_does_not_stop_is_named_and_not_waited_for(tasks):
    release = threading.Event()
    tasks.start("stuck", release.wait)
    assert tasks.stop(0.01) == ["stuck"]
    release.set()


def test_a_periodic_task_runs_again_after_it_fails(tasks, caplog):
    runs = []
    tasks.every("flaky", 0.001, lambda: runs.append(None) or 1 / (len(runs) - 1))
    eventually(lambda: len(runs) > 2)
    assert "the task 'flaky' failed" in caplog.text


def test_only_the_task_runner_makes_threads():
    root = Path(nearfit.__file__).parent
    makes_one = re.compile(r"\b(Thread|Timer|ThreadPoolExecutor)\(")
    makers = {
        str(path.relative_to(root)) for path in root.rglob("*.py") if makes_one.search(path.read_text())
    }
    assert makers == {"runtime/tasks.py"}
