"""What `nearfit node` and `nearfit exporter` both do to start and to stop."""

import contextlib
import ctypes
import gc
import logging
import os
import sys
from collections.abc import Iterator
from typing import NamedTuple

from prometheus_client import CollectorRegistry

from nearfit.config.node import NodeSettings
from nearfit.exporter.usage import Usage
from nearfit.host.gpus import GpuSource
from nearfit.host.nvml.source import NvmlGpus
from nearfit.host.simulated import SimulatedGpus
from nearfit.host.sysfs import read_numa_nodes
from nearfit.kube.pods import NodePods
from nearfit.model.errors import NearfitError
from nearfit.runtime import logs
from nearfit.runtime.metrics import process_registry
from nearfit.runtime.tasks import TaskRunner

log = logging.getLogger(__name__)

WAIT_FOR_GPUS = 4.0
_M_ARENA_MAX = -8


class Sampling(NamedTuple):
    source: GpuSource
    usage: Usage
    registry: CollectorRegistry
    tasks: TaskRunner


@contextlib.contextmanager
def running(settings: NodeSettings) -> Iterator[Sampling]:
    """Sampling starts first, so that the probe loads NVML in its own process while this one loads gRPC."""
    logs.set_up(settings.log_level, settings.log_format)
    tasks = TaskRunner()
    tasks.exit_on_signals()
    # A kubelet call must not wait for the GIL behind a busy thread, which by default takes 5 ms a turn.
    sys.setswitchinterval(0.001)
    # A placement makes a few thousand short-lived objects, and by default each 700 start a collection.
    gc.set_threshold(10_000)
    # By default glibc gives each thread a heap of its own, which never shrinks.
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
    # The API client loads HTTP/2 support if it can, which takes over 1 MiB, and never uses it.
    sys.modules.setdefault("h2", None)  # type: ignore[arg-type]
    try:
        yield sample_gpus(settings, tasks)
    except NearfitError as error:
        if settings.log_format != "json":
            raise
        log.critical("%s", error)
        tasks.exit(1)
    except Exception:
        # Python would wait for the thread pools, while this process held the lock on the state directory.
        log.critical("crashed", exc_info=True)
        tasks.exit(1)


def find_api(settings: NodeSettings, registry: CollectorRegistry | None = None) -> NodePods | None:
    api = None
    if settings.api_server == "auto":
        api = NodePods.find(os.environ, registry, settings.log_root, settings.pod_labels)
    if api is None and settings.pod_labels:
        log.warning("there is no API server, so --pod-labels has no effect")
    return api


def sample_gpus(settings: NodeSettings, tasks: TaskRunner) -> Sampling:
    interval, registry = settings.sample_interval, process_registry()
    source = GpuSource(interval)
    if settings.gpu_backend == "nvml":
        source = NvmlGpus(
            interval, profiling=settings.dcgm_names, roots=settings.driver_roots, registry=registry
        )
    elif settings.gpu_backend == "simulated":
        nodes = [node.id for node in read_numa_nodes(settings.sys_root) if node.cpus]
        source = SimulatedGpus(interval, settings.simulated_gpus, nodes, settings.proc_root)
    usage = Usage(settings.proc_root, interval)
    source.on_reading = usage.observe
    source.start(tasks)
    return Sampling(source, usage, registry, tasks)
