"""`nearfit scheduler`: the parts, wired together."""

import asyncio
import gc
import logging
import os
import socket
import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from aiohttp import web
from prometheus_client import CollectorRegistry

from nearfit import __version__
from nearfit.config.scheduler import SchedulerSettings
from nearfit.kube.client import ApiServer
from nearfit.kube.events import EventRecorder
from nearfit.model.policies import POLICIES
from nearfit.runtime import logs
from nearfit.runtime.metrics import process_registry, render
from nearfit.runtime.tasks import TaskRunner
from nearfit.scheduler.dispatcher.leases import Leases
from nearfit.scheduler.dispatcher.planner import Planner
from nearfit.scheduler.dispatcher.pod_groups import PodGroupInformers
from nearfit.scheduler.dispatcher.service import DispatcherService
from nearfit.scheduler.extender import handlers
from nearfit.scheduler.extender import server as extender_server
from nearfit.scheduler.extender.preemptor import Preemptor
from nearfit.scheduler.extender.requeuer import Requeuer
from nearfit.scheduler.extender.verbs import Extender
from nearfit.scheduler.framework.cycle import Profile
from nearfit.scheduler.informers import Informers
from nearfit.scheduler.metrics import (
    CacheCollector,
    CallMetrics,
    DispatcherCollector,
    PluginMetrics,
    wait_observer,
)
from nearfit.scheduler.queue.dispatch_cycle import Dispatcher
from nearfit.scheduler.queue.manager import QueueOptions, QueueStats
from nearfit.scheduler.queue.planners import Planners

log = logging.getLogger(__name__)

_WRITERS = 16
_MOST_QUEUED_EVENTS = 10_000


def run_scheduler(settings: SchedulerSettings) -> None:
    logs.set_up(settings.log_level, settings.log_format)
    tasks = TaskRunner()
    # Nothing is stored, and a write that is cut short is made again.
    tasks.exit_on_signals()
    sys.setswitchinterval(0.001)
    # The books are millions of objects with no cycles, and a full collection would stall every call.
    gc.set_threshold(50_000, 20, 100)
    asyncio.run(_run(settings, tasks))


def options_of(settings: SchedulerSettings) -> QueueOptions:
    return QueueOptions(
        settings.scheduler_name,
        settings.queue_order == "fifo",
        settings.keep_room_after,
        settings.gang_timeout,
    )


async def _run(settings: SchedulerSettings, tasks: TaskRunner) -> None:
    tls, server, loop = (
        extender_server.tls_of(settings),
        ApiServer.required(os.environ),
        asyncio.get_running_loop(),
    )
    loop.set_default_executor(tasks.pool("API writes", _WRITERS))
    loop.set_exception_handler(_crash)
    registry = process_registry()
    recorder, informers = PluginMetrics(registry), Informers(server, loop.call_soon_threadsafe, time.time)
    profile = Profile(scorers=POLICIES[settings.policy], clock=time.perf_counter, record=recorder.record)
    leases = Leases(server, settings.lease_namespace, settings.scheduler_name[0], "", Planners(), time.time)
    role = (_as_planner if settings.role == "planner" else _as_everything)(
        settings, informers, profile, leases, registry, tasks
    )

    async def alive(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def ready(_: web.Request) -> web.Response:
        not_ready_reason = informers.not_ready_reason
        return (
            web.Response(text=f"nearfit {not_ready_reason}\n", status=503)
            if not_ready_reason
            else await alive(_)
        )

    async def metrics(request: web.Request) -> web.Response:
        body, content_type = render(registry, request.headers.get("Accept", ""))
        return web.Response(body=body, headers={"Content-Type": content_type})

    probes = [web.get("/healthz", alive), web.get("/readyz", ready), web.get("/metrics", metrics)]
    address = await extender_server.serve(settings.listen, [*role.routes, *probes], tls)
    if settings.probe_address:
        await extender_server.serve(settings.probe_address, probes)
    # The same after a restart, which then need not wait for its own Lease to expire.
    leases.identity = f"{socket.gethostname()}:{address.port}"
    log.info("nearfit %s serves %s and metrics on %s", __version__, role.name, address)
    informers.start(tasks)
    await asyncio.gather(*(work() for work in role.works), _each_second(informers, recorder))


class _Role(NamedTuple):
    name: str
    routes: list[web.RouteDef]
    works: list[Callable[[], Awaitable[None]]]


def _as_planner(
    settings: SchedulerSettings,
    informers: Informers,
    profile: Profile,
    leases: Leases,
    registry: CollectorRegistry,
    tasks: TaskRunner,
) -> _Role:
    planner = Planner(
        informers.cache, profile, leases, settings.partition_nodes, lambda: informers.not_ready_reason
    )
    registry.register(CacheCollector(informers.cache, victims=lambda: 0))
    return _Role("a planner", [], [planner.run])


def _as_everything(
    settings: SchedulerSettings,
    informers: Informers,
    profile: Profile,
    leases: Leases,
    registry: CollectorRegistry,
    tasks: TaskRunner,
) -> _Role:
    cache, server, stats = informers.cache, leases.server, QueueStats(on_wait=wait_observer(registry))
    events = EventRecorder(server, most_queued=_MOST_QUEUED_EVENTS)
    events.start(tasks)
    preemptor = Preemptor(settings, informers, server, events, time.time)
    make = partial(Dispatcher, cache, profile, options_of(settings), leases.planners, stats, preemptor.rules)
    service = DispatcherService(
        cache, leases, make, lambda: informers.not_ready_reason, events, tasks.pool("PodGroup status")
    )
    groups = PodGroupInformers(
        server, cache.gangs, asyncio.get_running_loop().call_soon_threadsafe, service.note_group
    )
    informers.is_loading = lambda: groups.is_loading
    extender = Extender(profile, informers, preemptor, service, server, time.time)
    extender.served_schedulers.update(settings.scheduler_name)
    requeuer = Requeuer(informers, preemptor, extender.served_schedulers, server, time.time)
    registry.register(CacheCollector(cache, lambda: preemptor.victims + stats.victims))
    registry.register(DispatcherCollector(service, stats))
    return _Role(
        "kube-scheduler",
        handlers.routes(extender, CallMetrics(registry).observe),
        [partial(groups.run, tasks), service.run, requeuer.run],
    )


def _crash(loop: asyncio.AbstractEventLoop, context: dict[str, object]) -> None:
    """Books that missed a change could oversell, and a new process rebuilds them."""
    loop.default_exception_handler(context)
    if ("handle" in context or "future" in context) and not isinstance(context.get("exception"), OSError):
        os._exit(1)


async def _each_second(informers: Informers, recorder: PluginMetrics) -> None:
    told = informers.not_ready_reason
    while True:
        await asyncio.sleep(1)
        informers.age()
        recorder.flush()
        if informers.not_ready_reason != told:
            told = informers.not_ready_reason
            log.log(logging.WARNING if told else logging.INFO, "nearfit %s", told or "has read the cluster")
