"""One resource's socket, kept alive and registered with whichever kubelet is running."""

import asyncio
import contextlib
import logging
from pathlib import Path
from typing import Any

import grpc

from nearfit._proto.deviceplugin import api_pb2 as api
from nearfit._proto.deviceplugin import api_pb2_grpc as rpc
from nearfit.host.files import grpc_address
from nearfit.kubelet.sockets import CHANNEL_OPTIONS, KUBELET_SOCKET, listener, socket_name
from nearfit.node.frontends.deviceplugin.servicers import Servicer

log = logging.getLogger(__name__)

_FIRST_PAUSE = 0.01
_LONGEST_PAUSE = 1.0
_WATCH_EXPECTED_WITHIN = 5.0
_REGISTER_TIMEOUT = 12.0


class Endpoint:
    def __init__(self, directory: Path, servicer: Servicer) -> None:
        self.servicer = servicer
        self._directory = directory
        self._server: grpc.aio.Server | None = None
        self._socket: Path | None = None
        self._active = True
        self._registered_with: tuple[int, int] | None = None
        self._registered_at = 0.0
        self._stream_ended = False
        self._stream_ended_at = 0.0
        self._failure = ""
        self._wake = asyncio.Event()
        servicer.on_watcher_change = self._on_watcher_change

    @property
    def trouble(self) -> str:
        """Empty while a kubelet is watching, or none needs to."""
        if self.servicer.watchers or not self._active:
            return ""
        return f"no kubelet is watching {self.servicer.resource}" + (self._failure and f": {self._failure}")

    def wake(self) -> None:
        self._wake.set()

    def set_active(self, active: bool) -> None:
        """Inactive, it keeps its stream: ending that would make the kubelet drop the new owner."""
        if active and not self._active:
            self._registered_with = None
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
                    # Not wait_for, which in Python 3.11 can swallow a cancellation.
                    async with asyncio.timeout(_WATCH_EXPECTED_WITHIN if settled else pause):
                        await self._wake.wait()
                    pause = _FIRST_PAUSE
                except TimeoutError:
                    pause = _FIRST_PAUSE if settled else min(2 * pause, _LONGEST_PAUSE)
        finally:
            await self._unbind()

    async def _keep_registered(self) -> bool:
        try:
            path = self._directory / KUBELET_SOCKET
            status = path.stat()
            kubelet, clock = (status.st_ino, status.st_ctime_ns), asyncio.get_running_loop().time
            unwatched = not self.servicer.watchers and clock() - self._registered_at > _WATCH_EXPECTED_WITHIN
            if kubelet != self._registered_with or self._stream_ended or unwatched or not self._is_bound():
                await self._disconnect()
                # A starting kubelet deletes our socket before it listens, so make ours only after
                # that. Given one that is gone, it dials for 10 s, and fails pods meanwhile.
                if listener(path) is None:
                    raise ConnectionRefusedError(f"nothing listens on {path}")
                await self._bind()
                await self._register()
                self._registered_with, self._registered_at, self._failure = kubelet, clock(), ""
                resource = self.servicer.resource
                self.servicer.meters.registrations[resource,] += 1
                log.info(
                    "registered %s with the kubelet",
                    resource,
                    extra={"event": "Registered", "resource": resource},
                )
        except grpc.aio.AioRpcError as error:
            self._fail(str(error.details()))
        except (OSError, RuntimeError) as error:
            self._fail(str(error))
        return not self._failure

    def _fail(self, cause: str) -> None:
        if not self._failure:
            log.info("waiting to register %s: %s", self.servicer.resource, cause)
        self._failure, self._registered_with = cause, None

    def _is_bound(self) -> bool:
        return self._socket is not None and self._socket.exists()

    async def _disconnect(self) -> None:
        """Every stream that has ended by its return belongs to the old socket, and needs no answer."""
        await self._unbind()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_PAUSE):
                while self.servicer.watchers:
                    self._wake.clear()
                    await self._wake.wait()
        # Let the kubelet finish dropping the old connection, or an older one drops the new one instead.
        await asyncio.sleep(self._stream_ended_at + _FIRST_PAUSE - asyncio.get_running_loop().time())
        self._stream_ended = False

    async def _bind(self) -> None:
        """Always a new socket: Kubernetes 1.37 refuses one that it is connected to, and then forgets it."""
        path = self._directory / socket_name(self.servicer.resource)
        server = grpc.aio.server()
        rpc.add_DevicePluginServicer_to_server(self.servicer, server)  # type: ignore[arg-type]
        server.add_insecure_port(grpc_address(path))
        self._server, self._socket, self._registered_with = server, path, None
        await server.start()

    async def _unbind(self) -> None:
        server, self._server = self._server, None
        if server and self._socket:
            await server.stop(None)
            with contextlib.suppress(OSError):
                self._socket.unlink()
        self._socket = None

    async def _register(self) -> None:
        assert self._socket
        request = api.RegisterRequest(
            version="v1beta1",
            endpoint=self._socket.name,
            resource_name=self.servicer.resource,
            options=self.servicer.options,
        )
        target = grpc_address(self._directory / KUBELET_SOCKET)
        async with grpc.aio.insecure_channel(target, options=CHANNEL_OPTIONS) as channel:
            stub: Any = rpc.RegistrationStub(channel)
            call = asyncio.ensure_future(stub.Register(request, timeout=_REGISTER_TIMEOUT))
            try:
                while not (await asyncio.wait([call], timeout=_FIRST_PAUSE))[0]:
                    if not self._is_bound():
                        raise FileNotFoundError("our socket was deleted while the kubelet was dialling it")
                call.result()
            finally:
                call.cancel()
