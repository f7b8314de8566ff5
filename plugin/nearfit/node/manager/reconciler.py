"""The running plugin: an event loop that answers the kubelet, and one thread for the keeper."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Protocol

from nearfit.config.node import NodeSettings
from nearfit.kubelet.sockets import remove_dead_sockets, watch_sockets
from nearfit.model import names
from nearfit.node.frontends.deviceplugin.device_lists import DeviceList
from nearfit.node.frontends.deviceplugin.endpoint import Endpoint
from nearfit.node.frontends.deviceplugin.servicers import CountedServicer, Servicer, WholeServicer
from nearfit.node.manager.manager import ResourceManager
from nearfit.runtime.metrics import Metrics

log = logging.getLogger(__name__)

_RECONCILE_SECONDS = 1.0
_STUCK_SECONDS = 120


class Front(Protocol):
    """Another API on the same books."""

    def not_ready(self) -> list[str]: ...
    async def run(self) -> None: ...


class Plugin:
    def __init__(
        self,
        settings: NodeSettings,
        manager: ResourceManager,
        meters: Metrics,
        first_reading: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """`first_reading` waits for NVML, if the GPUs have not been read yet."""
        self._first_reading, self._is_starting = first_reading, first_reading is not None
        self._meters = meters
        self._directory = settings.plugins_dir
        self._manager = manager
        self._serves_devices = settings.serves_devices
        self._fronts: list[Front] = []
        self._endpoints: Mapping[str, Endpoint] = {}
        remove_dead_sockets(self._directory)
        self._offers = manager.reconcile()
        self._reconciled = time.monotonic()

    def add(self, front: Front) -> None:
        self._fronts.append(front)

    def not_alive(self) -> list[str]:
        silent = time.monotonic() - self._reconciled
        return [f"the books have not been reconciled for {silent:.0f} s"] if silent > _STUCK_SECONDS else []

    def not_ready(self) -> list[str]:
        endpoints = self._endpoints
        starting = [f"{resource} is not served yet" for resource in self._offers if resource not in endpoints]
        starting += ["the GPUs are being read for the first time"] if self._is_starting else []
        others = (reason for front in self._fronts for reason in front.not_ready())
        return [*self.not_alive(), *starting, *filter(None, (e.trouble for e in endpoints.values())), *others]

    async def run(self) -> None:
        """Until it is cancelled."""
        async with asyncio.TaskGroup() as tasks:
            if self._serves_devices:
                tasks.create_task(watch_sockets(self._directory, self._wake_endpoints))
            for front in self._fronts:
                tasks.create_task(front.run())
            while True:
                self._publish(tasks)
                if first_reading := self._first_reading:
                    self._first_reading = None
                    await first_reading()
                else:
                    await asyncio.sleep(_RECONCILE_SECONDS)
                try:
                    self._offers = await self._manager.later(self._reconcile)
                    self._reconciled = time.monotonic()
                except Exception:
                    log.exception("reconciling failed; the grants and device lists stand as they were")
                # One round later, so that the kubelet has the full lists by the time we are ready.
                self._is_starting = first_reading is not None

    def _reconcile(self) -> dict[str, DeviceList]:
        began = time.perf_counter()
        offers = self._manager.reconcile()
        self._meters.reconcile_times.add((), time.perf_counter() - began)
        return offers

    def _publish(self, tasks: asyncio.TaskGroup) -> None:
        for resource in self._offers.keys() - self._endpoints.keys():
            endpoint = Endpoint(self._directory, self._servicer(resource))
            self._endpoints = {**self._endpoints, resource: endpoint}
            tasks.create_task(endpoint.run())
        for resource, endpoint in self._endpoints.items():
            offer = self._offers.get(resource) or DeviceList({}, contested=endpoint.servicer.offer.contested)
            endpoint.servicer.publish(offer)
            endpoint.set_active(not offer.contested)

    def _servicer(self, resource: str) -> Servicer:
        if resource == names.WHOLE_GPU:
            return WholeServicer(self._meters, lambda: self._manager.whole_terms)
        return CountedServicer(resource, self._meters, self._prepare)

    async def _prepare(self, resource: str, ids: frozenset[str]) -> None:
        await self._manager.later(lambda: self._manager.prepare(resource, ids))

    def _wake_endpoints(self) -> None:
        """A new kubelet fails pods unless we register at once."""
        for endpoint in self._endpoints.values():
            endpoint.wake()
