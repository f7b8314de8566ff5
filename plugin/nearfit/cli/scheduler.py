"""`nearfit scheduler` wires the extender, the dispatcher or a planner to the API server."""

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
from nearfit.scheduler.dispatcher.effect_runner import EffectRunner
from nearfit.scheduler.dispatcher.membership import Membership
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

log = logging.getLogger(__name__)

_WRITERS = 16
_MOST_QUEUED_EVENTS = 10_000


def run_scheduler(settings: SchedulerSettings) -> None:
    logs.set_up(settings.log_level, settings.log_format)
    tasks = TaskRunner()
    # The scheduler stores nothing, and the next leader repeats any write that was interrupted.
    tasks.exit_on_signals()
    sys.setswitchinterval(0.001)
    # The cache is millions of objects with no cycles, and a full collection would stall every call.
    gc.set_threshold(50_000, 20, 100)
    asyncio.run(_run(settings, tasks))


def options_of(settings: SchedulerSettings) -> QueueOptions:
    return QueueOptions(
        settings.scheduler_name,
        settings.queue_order == "fifo",
        settings.keep_room_after,
        settings.gang_timeout,
    )


class _Shared(NamedTuple):
    """What both roles need."""

    settings: SchedulerSettings
    tasks: TaskRunner
    server: ApiServer
    registry: CollectorRegistry
    informers: Informers
    membership: Membership
    profile: Profile


class _Role(NamedTuple):
    name: str
    routes: list[web.RouteDef]
    loops: list[Callable[[], Awaitable[None]]]


async def _run(settings: SchedulerSettings, tasks: TaskRunner) -> None:
    tls, server = extender_server.tls_of(settings), ApiServer.required(os.environ)
    loop, registry = asyncio.get_running_loop(), process_registry()
    loop.set_default_executor(tasks.pool("API writes", _WRITERS))
    loop.set_exception_handler(_crash)
    informers, plugin_metrics = (
        Informers(server, loop.call_soon_threadsafe, time.time),
        PluginMetrics(registry),
    )
    membership = Membership(server, settings.lease_namespace, settings.scheduler_name[0], time.time)
    profile = Profile(
        scorers=POLICIES[settings.policy], clock=time.perf_counter, record=plugin_metrics.record
    )
    shared = _Shared(settings, tasks, server, registry, informers, membership, profile)
    role = _planner_role(shared) if settings.role == "planner" else _scheduler_role(shared)

    probes = _probe_routes(informers, registry)
    address = await extender_server.serve(settings.listen, [*role.routes, *probes], tls)
    if settings.probe_address:
        await extender_server.serve(settings.probe_address, probes)
    # A restarted process has the same identity, so it need not wait for its own Lease to expire.
    membership.leases.identity = f"{socket.gethostname()}:{address.port}"
    log.info("nearfit %s serves %s and metrics on %s", __version__, role.name, address)
    informers.start(tasks)
    await asyncio.gather(*(run() for run in role.loops), _each_second(informers, plugin_metrics))


def _probe_routes(informers: Informers, registry: CollectorRegistry) -> list[web.RouteDef]:
    async def alive(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def ready(request: web.Request) -> web.Response:
        reason = informers.not_ready_reason()
        return web.Response(text=f"nearfit {reason}\n", status=503) if reason else await alive(request)

    async def metrics(request: web.Request) -> web.Response:
        body, content_type = render(registry, request.headers.get("Accept", ""))
        return web.Response(body=body, headers={"Content-Type": content_type})

    return [web.get("/healthz", alive), web.get("/readyz", ready), web.get("/metrics", metrics)]


def _planner_role(shared: _Shared) -> _Role:
    cache, not_ready = shared.informers.cache, shared.informers.not_ready_reason
    planner = Planner(cache, shared.profile, shared.membership, shared.settings.partition_nodes, not_ready)
    shared.registry.register(CacheCollector(cache, victims=lambda: 0))
    return _Role("a planner", [], [planner.run])


def _scheduler_role(shared: _Shared) -> _Role:
    settings, tasks, server, registry, informers, membership, profile = shared
    cache, not_ready, clock = informers.cache, informers.not_ready_reason, time.time

    # A victim's event must not wait behind the events of a long queue, nor be dropped for them.
    queue_events, eviction_events = (
        EventRecorder(server, most_queued=_MOST_QUEUED_EVENTS, retries=False) for _ in range(2)
    )
    queue_events.start(tasks)
    eviction_events.start(tasks)
    preemptor = Preemptor(settings, cache, informers.budgets, server, eviction_events, clock)

    stats = QueueStats(on_wait=wait_observer(registry))
    new_dispatcher = partial(
        Dispatcher, cache, profile, options_of(settings), membership.planners, stats, preemptor.rules
    )
    effects = EffectRunner(
        server,
        queue_events,
        eviction_events,
        tasks.pool("PodGroup status"),
        lambda: bool(membership.known_planners),
        clock,
    )
    service = DispatcherService(new_dispatcher, membership.elector, effects, not_ready, clock)
    cache.on_pod = service.on_pod
    run_update = asyncio.get_running_loop().call_soon_threadsafe
    groups = PodGroupInformers(
        server, cache.gangs, run_update, service.on_pod_group, service.on_member_succeeded
    )
    informers.is_loading = lambda: groups.is_loading

    extender = Extender(profile, cache, not_ready, preemptor, service, server, clock)
    extender.served_schedulers.update(settings.scheduler_name)
    requeuer = Requeuer(cache, not_ready, preemptor, extender.served_schedulers, server, clock)

    registry.register(CacheCollector(cache, lambda: preemptor.victims + stats.victims))
    registry.register(DispatcherCollector(service, membership, stats))
    loops: list[Callable[[], Awaitable[None]]] = [
        partial(groups.run, tasks),
        partial(membership.run, as_planner=False),
        service.run,
        requeuer.run,
    ]
    return _Role("kube-scheduler", handlers.routes(extender, CallMetrics(registry).observe), loops)


def _crash(loop: asyncio.AbstractEventLoop, context: dict[str, object]) -> None:
    """A cache that missed a change could oversell, so the process exits and its successor rebuilds it."""
    loop.default_exception_handler(context)
    if ("handle" in context or "future" in context) and not isinstance(context.get("exception"), OSError):
        os._exit(1)


async def _each_second(informers: Informers, plugin_metrics: PluginMetrics) -> None:
    logged = informers.not_ready_reason()
    while True:
        await asyncio.sleep(1)
        informers.expire()
        plugin_metrics.flush()
        if (reason := informers.not_ready_reason()) != logged:
            logged = reason
            log.log(
                logging.WARNING if reason else logging.INFO, "nearfit %s", reason or "has read the cluster"
            )
