"""When one resource registers again, so that whichever kubelet is running watches its device list."""

import asyncio
import contextlib
import time
from functools import partial
from pathlib import Path
from typing import Any

import grpc

from nearfit._proto.deviceplugin import api_pb2 as api
from nearfit._proto.deviceplugin import api_pb2_grpc as rpc
from nearfit.kubelet.registrar import Registrar
from nearfit.kubelet.sockets import socket_name
from nearfit.node.frontends.deviceplugin.servicers import Servicer

_FIRST_PAUSE = 0.01
_LONGEST_PAUSE = 1.0
_WATCH_EXPECTED_WITHIN = 5.0
_REGISTER_TIMEOUT = 12.0


class Endpoint:
    def __init__(self, directory: Path, servicer: Servicer) -> None:
        self.servicer = servicer
        self._registrar = Registrar(
            directory,
            servicer.resource,
            servicer.metrics,
            socket_name=partial(socket_name, servicer.resource),
            add_services=partial(rpc.add_DevicePluginServicer_to_server, servicer),  # type: ignore[arg-type]
        )
        self._active = True
        self._stream_ended = False
        self._stream_ended_at = 0.0
        self._wake = asyncio.Event()
        servicer.on_watcher_change = self._on_watcher_change

    @property
    def not_ready_reason(self) -> str:
        """Empty while a kubelet is watching, or none needs to."""
        if self.servicer.watchers or not self._active:
            return ""
        failure = self._registrar.failure
        return f"no kubelet is watching {self.servicer.resource}" + (failure and f": {failure}")

    def wake(self) -> None:
        self._wake.set()

    def set_active(self, active: bool) -> None:
        """An inactive endpoint keeps its stream: ending it would make the kubelet drop the new owner."""
        if active and not self._active:
            self._registrar.forget_kubelet()
            self.wake()
        self._active = active

    def _on_watcher_change(self, joined: bool) -> None:
        # Whichever stream ends, an older kubelet drops the resource's current connection.
        if not joined:
            self._stream_ended, self._stream_ended_at = True, asyncio.get_running_loop().time()
            self.wake()

    async def run(self) -> None:
        pause = _FIRST_PAUSE
        try:
            while True:
                self._wake.clear()
                settled = not self._active or await self._keep_registered()
                try:
                    # asyncio.wait_for is avoided, because in Python 3.11 it can swallow a cancellation.
                    async with asyncio.timeout(_WATCH_EXPECTED_WITHIN if settled else pause):
                        await self._wake.wait()
                    pause = _FIRST_PAUSE
                except TimeoutError:
                    pause = _FIRST_PAUSE if settled else min(2 * pause, _LONGEST_PAUSE)
        finally:
            await self._registrar.unbind()

    async def _keep_registered(self) -> bool:
        registrar = self._registrar
        with registrar.attempt():
            is_overdue = time.monotonic() - registrar.registered_at > _WATCH_EXPECTED_WITHIN
            is_dropped = self._stream_ended or (is_overdue and not self.servicer.watchers)
            if registrar.has_new_kubelet() or is_dropped or not registrar.has_socket():
                # Kubernetes 1.37 refuses a socket that it is connected to, so we always make a new one.
                await self._disconnect()
                await registrar.register(self._send_registration)
        return not registrar.failure

    async def _disconnect(self) -> None:
        """Waits for the old socket's streams to end, so that their end does not cause a new registration."""
        await self._registrar.unbind()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_PAUSE):
                while self.servicer.watchers:
                    self._wake.clear()
                    await self._wake.wait()
        # Let the kubelet finish dropping the old connection, or an older one drops the new one instead.
        await asyncio.sleep(self._stream_ended_at + _FIRST_PAUSE - asyncio.get_running_loop().time())
        self._stream_ended = False

    async def _send_registration(self, channel: grpc.aio.Channel, endpoint: str) -> None:
        resource, options = self.servicer.resource, self.servicer.options
        request = api.RegisterRequest(
            version="v1beta1", endpoint=endpoint, resource_name=resource, options=options
        )
        stub: Any = rpc.RegistrationStub(channel)
        await stub.Register(request, timeout=_REGISTER_TIMEOUT)
