"""`nearfit node`: the parts, wired together."""

import asyncio
import contextlib
import logging
import signal
import time
from collections.abc import Awaitable, Callable
from concurrent import futures
from pathlib import Path
from typing import NoReturn

from prometheus_client import CollectorRegistry

from nearfit import __version__
from nearfit.cli import service
from nearfit.cli.standby import Standby, has_device_allocations, refuse_unknown_gpus
from nearfit.config.knobs import read_knobs
from nearfit.config.node import NodeSettings
from nearfit.config.values import Address
from nearfit.exporter.collector import Collector
from nearfit.exporter.memory_use import memory_use
from nearfit.exporter.routes import metrics_route, top_route
from nearfit.exporter.snapshot import Snapshot
from nearfit.exporter.views import NodeStateView
from nearfit.formats.status import report
from nearfit.host.gpus import GpuSource
from nearfit.host.inventory import Inventory, missing_driver
from nearfit.host.pod_logs import read_names
from nearfit.host.procfs import boot_id
from nearfit.kube.pods import NodePods
from nearfit.kubelet.sockets import check_directory, remove_dead_sockets
from nearfit.model.errors import NearfitError
from nearfit.model.limits import InForce, weakest
from nearfit.model.state import NodeState
from nearfit.node.assembly import Node
from nearfit.node.manager.manager import ResourceManager
from nearfit.node.manager.reconciler import Reconciler
from nearfit.node.manager.store import Busy, StateStore
from nearfit.node.pod_names import PodNames
from nearfit.runtime import logs
from nearfit.runtime.http import (
    NODE_SOCKET,
    Handler,
    Request,
    Response,
    Routes,
    probe,
    serve_port,
    serve_socket,
)
from nearfit.runtime.tasks import TaskRunner

log = logging.getLogger(__name__)

_WAIT_FOR_KUBELET_MS = 200
_WAIT_WITH_RUNNING_PODS = 0.2
_LONGEST_STOP = 3
_RETRY_SECONDS = 5
_SIGNAL_SECONDS = 0.2


def run_node(settings: NodeSettings, sampling: service.Sampling) -> NoReturn:
    source, usage, registry, tasks = sampling
    api = _api(settings, registry)
    inventory = Inventory(settings, source)
    knobs = read_knobs(settings.qrm_knobs)
    if api:
        api.kept_annotations = {rule.pod_explicitly_annotation_key for rule in knobs.values()}
    if settings.serves_devices:
        check_directory(settings.plugins_dir)
    routes: dict[str, Handler] = {}
    standby_tasks = TaskRunner()
    store, address = _open_store(settings, sampling, api, routes, standby_tasks)
    logs.name_pods(PodNames(settings.log_root, api, lambda: store.state).find)
    first_reading = _wait_for_gpus(settings, source, store.state)
    refuse_unknown_gpus(inventory, store.state)
    remove_dead_sockets(settings.plugins_dir)
    manager = ResourceManager(settings, store, inventory, api, tasks, memory_use=lambda: memory_use(usage))
    node = Node(settings, manager, source, api, knobs, tasks, registry)
    node.start()
    reconciler = Reconciler(manager, registry, first_reading)

    def warnings() -> list[str]:
        return [*manager.conditions.current(), *reconciler.not_ready()]

    def not_ready() -> list[str]:
        driver = missing_driver(source.inventory, settings.sys_root) if settings.serves_devices else []
        return [*reconciler.not_ready(), *node.obstacles(), *driver]

    view = NodeStateView(lambda: store.state, manager.in_force, lambda: node.watchdog.overruns, warnings)
    collector = Collector(settings, source, usage, view, api)
    collector.subscribers.append(node.watchdog.observe)

    def status(_: Request) -> Response:
        found = report(
            store.state, read_names(settings.log_root), warnings(), _in_force(collector.snapshot())
        )
        return Response.json(found)

    routes |= {
        "/metrics": metrics_route(settings, collector.snapshot, registry),
        "/healthz": probe(lambda: [*reconciler.not_alive(), *collector.not_alive()]),
        "/readyz": probe(not_ready),
    }
    address = address or serve_port(settings.metrics_address, routes, tasks)
    private = {"/status": status, "/top": top_route(settings, collector.snapshot, tasks)}
    _serve_status(settings.state_dir / NODE_SOCKET, private, tasks)
    log.info(
        "nearfit %s has %d GPUs, and serves metrics on %s",
        __version__,
        len(source.inventory.devices),
        address,
    )
    collector.start(tasks)
    if not api:
        log.info("no API server is in use, so pods' annotations are not read")

    def once_registered() -> None:
        node.connect_to_api_server()
        standby_tasks.stop(timeout=0)

    asyncio.run(_run_until_signalled(reconciler, tasks, once_registered))
    tasks.exit()


def _wait_for_gpus(
    settings: NodeSettings, source: GpuSource, state: NodeState
) -> Callable[[], Awaitable[None]] | None:
    """Returns a function that finishes the wait, if the wait was cut short.

    Until we register, a restarting kubelet can fail running pods. Their IDs are listed without NVML.
    """

    async def rest() -> None:
        deadline = time.monotonic() + service.WAIT_FOR_GPUS
        while not source.wait_until_read(0) and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    has_running_pods = has_device_allocations(state) and state.boot_id == boot_id(settings.proc_root)
    is_read = source.wait_until_read(_WAIT_WITH_RUNNING_PODS if has_running_pods else service.WAIT_FOR_GPUS)
    return rest if has_running_pods and not is_read else None


def _serve_status(file: Path, routes: Routes, tasks: TaskRunner) -> None:
    """It keeps trying, because a full or read-only disk may be fixed."""

    def retry() -> None:
        while tasks.sleep(_RETRY_SECONDS):
            with contextlib.suppress(OSError):
                return serve_socket(file, routes, tasks)
        return None

    try:
        serve_socket(file, routes, tasks)
    except OSError as error:
        log.warning("'nearfit status' shows the checkpoint until its socket can be made: %s", error)
        tasks.start("status socket", retry)


def _api(settings: NodeSettings, registry: CollectorRegistry) -> NodePods | None:
    api = service.find_api(settings, registry)
    needing_api = {
        "--evict-overruns": settings.evict_overruns,
        "--placement-timeout": settings.placement_timeout,
        "--daemon-set": settings.daemon_set,
    }
    for flag, is_set in needing_api.items():
        if is_set and api is None:
            raise NearfitError(f"{flag} needs the API server. Set KUBECONFIG, or use a service account.")
    if settings.mps_shm_dir and not settings.mps_pipe_dir:
        raise NearfitError("--mps-shm-dir has no effect alone. Set --mps-pipe-dir too.")
    if settings.daemon_set and not settings.standby:
        raise NearfitError("--daemon-set has no effect alone. Set --standby too.")
    return api


def _open_store(
    settings: NodeSettings,
    sampling: service.Sampling,
    api: NodePods | None,
    routes: dict[str, Handler],
    standby_tasks: TaskRunner,
) -> tuple[StateStore, Address | None]:
    """In an upgrade the old instance may still be running. Until it exits, this one only answers probes."""
    try:
        return StateStore(settings.state_dir, sampling.registry), None
    except Busy as busy:
        reason, address = f"{busy}; waiting for it to exit", None
    waiting = probe(lambda: [reason])
    routes |= {"/healthz": probe(list), "/readyz": waiting, "/metrics": waiting}
    if settings.standby:
        standby = Standby(settings, sampling.source, api)
        standby.start(standby_tasks)
        # Prometheus gives both pods of a node the same labels, so a failed scrape would mark the node down.
        routes |= {"/readyz": probe(standby.obstacles), "/metrics": lambda _: Response([])}
    # Outside a pod, the old instance still has the port, so this can fail.
    with contextlib.suppress(NearfitError):
        address = serve_port(settings.metrics_address, routes, sampling.tasks)
    level = logging.INFO if settings.standby else logging.WARNING
    log.log(level, "%s%s", reason, f", with probes on {address}" if address else "")
    # Another thread blocks on the lock, because this one must stay free to handle signals.
    store = standby_tasks.pool("lock").submit(StateStore, settings.state_dir, sampling.registry, wait=True)
    while not futures.wait([store], _SIGNAL_SECONDS).done:
        pass
    routes["/readyz"] = probe(lambda: ["it is taking over from the previous instance"])
    return store.result(), address


def _in_force(snapshot: Snapshot) -> dict[tuple[str, str], InForce]:
    found: dict[tuple[str, str], list[InForce]] = {}
    for container in (container for gpu in snapshot.gpus for container in gpu.containers):
        if container.limits:
            found.setdefault((container.ref.pod_uid, container.ref.container), []).append(container.limits)
    return {key: weakest(limits) for key, limits in found.items()}


async def _run_until_signalled(
    reconciler: Reconciler, tasks: TaskRunner, once_registered: Callable[[], None]
) -> None:
    task = asyncio.create_task(reconciler.run())
    loop = asyncio.get_running_loop()

    def stop() -> None:
        task.cancel()
        loop.call_later(_LONGEST_STOP, tasks.exit)

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop)
    for _ in range(_WAIT_FOR_KUBELET_MS // 5):
        if reconciler.not_ready() and not task.done():
            await asyncio.sleep(0.005)
    once_registered()
    with contextlib.suppress(asyncio.CancelledError):
        await task
    log.info("shutting down; existing allocations are kept")
