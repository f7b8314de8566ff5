import os
import tempfile
from pathlib import Path

import psutil
import pytest
from hypothesis import settings

from nearfit.runtime.tasks import TaskRunner

pytest.register_assert_rewrite("tests.support")

from tests.support import standin as standins  # noqa: E402
from tests.support.api_server import ApiServer  # noqa: E402
from tests.support.cluster import Cluster  # noqa: E402
from tests.support.ray import RayExporter  # noqa: E402
from tests.support.rigs import Desk, Rig  # noqa: E402
from tests.support.runtime import Runtime  # noqa: E402
from tests.support.scheduler import Scheduler  # noqa: E402

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def standin_library(tmp_path_factory):
    if "LAB" in os.environ:
        # The lab has built it already, and compiling is slow in the virtual machine.
        return Path(os.environ.get("LAB_TOOLS", Path.home() / ".cache/nearfit-lab")) / "nvml"
    return standins.build(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def standin(standin_library, tmp_path):
    return standins.StandIn(standin_library, tmp_path / "gpus.txt")


@pytest.fixture
def short_dir():
    """pytest's own directories are too long to hold a socket."""
    with tempfile.TemporaryDirectory(prefix="nf", dir="/tmp") as directory:
        yield Path(directory)


@pytest.fixture(autouse=True)
def real_procfs(monkeypatch):
    """psutil keeps its procfs in a global, which the product points at a test's --proc-root."""
    monkeypatch.setattr(psutil, "PROCFS_PATH", "/proc")


@pytest.fixture
def tasks():
    """Every thread that a test starts through it must have ended when the test has."""
    tasks = TaskRunner()
    yield tasks
    assert tasks.stop(30) == []


@pytest.fixture
def rig(short_dir, standin):
    rig = Rig(short_dir, standin)
    yield rig
    rig.close()


@pytest.fixture
def api_server(tmp_path, monkeypatch):
    server = ApiServer(tmp_path)
    monkeypatch.setenv("no_proxy", "*")
    yield server
    server.close()


def _starting(kind, directory):
    started = []

    def start(env=None, **flags):
        started.append(kind(directory / f"{kind.__name__}-{len(started)}.log", env, **flags))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        print(process.log.read_text())
    assert not any("Traceback" in process.log.read_text() for process in started)


@pytest.fixture
def start_scheduler(tmp_path):
    yield from _starting(Scheduler, tmp_path)


@pytest.fixture
def start_ray_exporter(tmp_path):
    yield from _starting(RayExporter, tmp_path)


@pytest.fixture
def desk(short_dir):
    desk = Desk(short_dir)
    yield desk
    desk.stop()


@pytest.fixture
def runtime(desk):
    runtime = Runtime(desk.host)
    yield runtime
    runtime.stop()


@pytest.fixture
def cluster(tmp_path, standin):
    cluster = Cluster(tmp_path, standin)
    yield cluster
    cluster.close()
