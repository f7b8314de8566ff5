"""The QRM socket in one directory, kept registered by whichever way that directory calls for."""

import contextlib
import logging
import os
import time
from pathlib import Path
from typing import Any

import grpc

from nearfit._proto.pluginregistration import api_pb2 as watcher
from nearfit._proto.pluginregistration import api_pb2_grpc as watcher_rpc
from nearfit._proto.qrm import api_pb2 as api
from nearfit._proto.qrm import api_pb2_grpc as rpc
from nearfit.host.files import grpc_address
from nearfit.kubelet.calls import Context
from nearfit.kubelet.sockets import CHANNEL_OPTIONS, KUBELET_SOCKET, listener
from nearfit.model.errors import quote
from nearfit.node.frontends.qrm.servicer import OPTIONS, QrmServicer
from nearfit.placement.qrm.names import MEMORY

log = logging.getLogger(__name__)

SOCKET = "nearfit-qrm-memory.sock"
VERSION = "v1alpha1"
# Callers reconcile every 3 or 5 s.
_SILENT_SECONDS = 60
_REGISTER_TIMEOUT = 5


class QrmEndpoint:
    """A caller that listens on kubelet.sock beside us is called. Any other finds us by watching."""

    def __init__(self, directory: Path, servicer: QrmServicer) -> None:
        self.directory = directory
        self._servicer = servicer
        self._server: grpc.aio.Server | None = None
        self._bound_at = self._registered_at = float("-inf")
        self._registered_with: tuple[int, int] | None = None
        self._failure = ""

    @property
    def is_heard(self) -> bool:
        """Whether a caller has taken this socket, and has called of late."""
        latest = max(self._registered_at, self._servicer.last_heard)
        is_taken = self._server is not None and self._registered_at >= self._bound_at
        return is_taken and time.monotonic() - latest < _SILENT_SECONDS

    @property
    def trouble(self) -> str:
        cause = self._failure and f": {self._failure}"
        return "" if self.is_heard else f"no QRM caller uses {self.directory / SOCKET}{cause}"

    async def GetInfo(self, request: watcher.InfoRequest, context: Context) -> watcher.PluginInfo:
        return watcher.PluginInfo(type="ResourcePlugin", name=MEMORY, supported_versions=[VERSION])

    async def NotifyRegistrationStatus(
        self, status: watcher.RegistrationStatus, context: Context
    ) -> watcher.RegistrationStatusResponse:
        if status.plugin_registered:
            self._succeed()
        else:
            self._registered_at = float("-inf")
            stock = " A stock kubelet has no QRM." if "no handler" in status.error else ""
            self._fail(f"it was refused with {quote(status.error[-80:])}.{stock}")
        return watcher.RegistrationStatusResponse()

    async def keep(self) -> None:
        try:
            # A watcher acts only on a new socket, so that is the one way to ask it again.
            silent = time.monotonic() - max(self._bound_at, self._registered_at, self._servicer.last_heard)
            if silent > _SILENT_SECONDS or not self._is_bound():
                await self._bind()
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(self.directory / KUBELET_SOCKET)
                if (caller := (status.st_ino, status.st_ctime_ns)) != self._registered_with:
                    await self._register(caller)
        except grpc.aio.AioRpcError as error:
            self._fail(str(error.details()))
        except (OSError, RuntimeError) as error:
            self._fail(str(error))

    async def close(self) -> None:
        server, self._server = self._server, None
        if server:
            await server.stop(None)
            with contextlib.suppress(OSError):
                (self.directory / SOCKET).unlink()

    def has_caller_beside(self) -> bool:
        return os.path.exists(self.directory / KUBELET_SOCKET)

    def _is_bound(self) -> bool:
        return self._server is not None and os.path.exists(self.directory / SOCKET)

    async def _bind(self) -> None:
        await self.close()
        self.directory.mkdir(parents=True, exist_ok=True)
        # We hold the ledger's lock, so one that is there is a dead instance's.
        (self.directory / SOCKET).unlink(missing_ok=True)
        server = grpc.aio.server()
        rpc.add_ResourcePluginServicer_to_server(self._servicer, server)  # type: ignore[arg-type]
        watcher_rpc.add_RegistrationServicer_to_server(self, server)  # type: ignore[arg-type]
        server.add_insecure_port(grpc_address(self.directory / SOCKET))
        self._server, self._bound_at, self._registered_with = server, time.monotonic(), None
        await server.start()

    async def _register(self, caller: tuple[int, int]) -> None:
        self._registered_at = float("-inf")
        path = self.directory / KUBELET_SOCKET
        if listener(path) is None:
            raise ConnectionRefusedError(f"nothing listens on {path}")
        # A starting caller empties the directory before it listens.
        if not self._is_bound():
            await self._bind()
        request = api.RegisterRequest(version=VERSION, endpoint=SOCKET, resource_name=MEMORY, options=OPTIONS)
        async with grpc.aio.insecure_channel(grpc_address(path), options=CHANNEL_OPTIONS) as channel:
            stub: Any = rpc.RegistrationStub(channel)
            await stub.Register(request, timeout=_REGISTER_TIMEOUT)
        self._registered_with = caller
        self._succeed()

    def _succeed(self) -> None:
        self._registered_at, self._failure = time.monotonic(), ""
        self._servicer.meters.registrations[MEMORY,] += 1
        log.info(
            "registered %s with the QRM caller", MEMORY, extra={"event": "Registered", "resource": MEMORY}
        )

    def _fail(self, cause: str) -> None:
        if cause != self._failure:
            log.warning("waiting to register %s: %s", MEMORY, cause)
        self._failure = cause
