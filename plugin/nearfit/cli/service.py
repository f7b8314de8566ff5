"""What `nearfit node` and `nearfit exporter` both do to start and to stop."""

import logging
import os
import signal
import sys
from typing import NoReturn

from nearfit.config.settings import Settings
from nearfit.exporter.usage import Usage
from nearfit.host.gpus import GpuSource
from nearfit.host.nvml.source import NvmlGpus
from nearfit.host.simulated import SimulatedGpus
from nearfit.host.sysfs import read_numa_nodes
from nearfit.kube.pods import NodePods

log = logging.getLogger(__name__)

WAIT_FOR_GPUS = 4.0


def become_service(settings: Settings) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    logging.getLogger("nearfit").setLevel(settings.log_level.upper())
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: leave())
    # A call must not queue behind a busy thread for Python's default of 5 ms a turn.
    sys.setswitchinterval(0.001)


def leave() -> NoReturn:
    """Waits for no thread: one may be stuck on a disk, and every write is safe to cut short."""
    logging.shutdown()
    os._exit(0)


def find_api(settings: Settings) -> NodePods | None:
    api = NodePods.find(os.environ) if settings.api_server == "auto" else None
    if api is None and settings.pod_labels:
        log.warning("there is no API server, so --pod-labels has no effect")
    return api


def sample_gpus(settings: Settings) -> tuple[GpuSource, Usage]:
    interval = settings.sample_interval
    source = GpuSource(interval)
    if settings.gpu_backend == "nvml":
        source = NvmlGpus(interval, profiling=settings.dcgm_names)
    elif settings.gpu_backend == "simulated":
        nodes = [node.id for node in read_numa_nodes(settings.sys_root) if node.cpus]
        source = SimulatedGpus(interval, settings.simulated_gpus, nodes, settings.proc_root)
    usage = Usage(settings.proc_root, interval)
    source.on_reading = usage.observe
    source.start()
    return source, usage
