"""The device plugin's sockets: one for each resource that the node has anything of."""

import asyncio
from collections.abc import Callable, Mapping
from pathlib import Path

from nearfit.kubelet.sockets import watch_sockets
from nearfit.node.frontends.deviceplugin.device_lists import DeviceList
from nearfit.node.frontends.deviceplugin.endpoint import Endpoint
from nearfit.node.frontends.deviceplugin.servicers import Servicer


class DevicePluginServer:
    def __init__(self, directory: Path, new_servicer: Callable[[str], Servicer]) -> None:
        self.device_lists: Mapping[str, DeviceList] = {}
        self.subscribers: list[Callable[[Mapping[str, DeviceList]], None]] = []
        """Each gets the new lists on the thread that publishes them, and must not wait."""
        self._directory, self._new_servicer = directory, new_servicer
        self._endpoints: Mapping[str, Endpoint] = {}
        self._changed = asyncio.Event()
        self._loop: asyncio.AbstractEventLoop | None = None

    def publish(self, device_lists: Mapping[str, DeviceList]) -> None:
        """Any thread may call it."""
        self.device_lists = device_lists
        if self._loop:
            self._loop.call_soon_threadsafe(self._changed.set)
        for subscriber in self.subscribers:
            subscriber(device_lists)

    def not_ready(self) -> list[str]:
        endpoints = self._endpoints
        unserved = [f"{name} is not served yet" for name in self.device_lists if name not in endpoints]
        return [*unserved, *filter(None, (endpoint.not_ready_reason for endpoint in endpoints.values()))]

    async def run(self) -> None:
        self._loop = asyncio.get_running_loop()
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(watch_sockets(self._directory, self._wake_endpoints))
                while True:
                    self._changed.clear()
                    self._serve(self.device_lists, group)
                    await self._changed.wait()
        finally:
            self._loop = None

    def _serve(self, device_lists: Mapping[str, DeviceList], group: asyncio.TaskGroup) -> None:
        for resource in device_lists.keys() - self._endpoints.keys():
            endpoint = Endpoint(self._directory, self._new_servicer(resource))
            self._endpoints = {**self._endpoints, resource: endpoint}
            group.create_task(endpoint.run())
        for resource, endpoint in self._endpoints.items():
            servicer = endpoint.servicer
            devices = device_lists.get(resource) or DeviceList({}, contested=servicer.device_list.contested)
            servicer.publish(devices)
            endpoint.set_active(not devices.contested)

    def _wake_endpoints(self) -> None:
        """A new kubelet fails pods unless we register at once."""
        for endpoint in self._endpoints.values():
            endpoint.wake()
