"""When the QRM socket in one directory is made anew, and when it registers again."""

import contextlib
import logging
import os
import time
from pathlib import Path
from typing import Any

import grpc

from nearfit._proto.pluginregistration import api_pb2 as watcher
from nearfit._proto.qrm import api_pb2 as api
from nearfit._proto.qrm import api_pb2_grpc as rpc
from nearfit.kubelet.plugin_watcher import WatcherServicer
from nearfit.kubelet.registrar import Registrar
from nearfit.kubelet.sockets import KUBELET_SOCKET
from nearfit.model.errors import quote
from nearfit.node.frontends.qrm.servicer import OPTIONS, QrmServicer
from nearfit.placement.qrm.names import MEMORY

SOCKET = "nearfit-qrm-memory.sock"
VERSION = "v1alpha1"
# Callers reconcile every 3 or 5 s.
_SILENT_SECONDS = 60
_REGISTER_TIMEOUT = 5


class QrmEndpoint:
    """We register with a caller that listens on kubelet.sock beside us. Any other finds us by watching."""

    def __init__(self, directory: Path, servicer: QrmServicer) -> None:
        self.directory = directory
        self._servicer = servicer
        self._registrar = Registrar(
            directory,
            MEMORY,
            servicer.metrics,
            socket_name=lambda: SOCKET,
            add_services=self._add_services,
            caller="the QRM caller",
            failure_level=logging.WARNING,
        )

    @property
    def is_in_use(self) -> bool:
        """Whether a caller has accepted this socket, and has called recently."""
        registrar = self._registrar
        latest = max(registrar.registered_at, self._servicer.last_heard)
        is_accepted = registrar.is_serving and registrar.registered_at >= registrar.bound_at
        return is_accepted and time.monotonic() - latest < _SILENT_SECONDS

    @property
    def not_ready_reason(self) -> str:
        cause = self._registrar.failure and f": {self._registrar.failure}"
        return "" if self.is_in_use else f"no QRM caller uses {self.directory / SOCKET}{cause}"

    async def keep_registered(self) -> None:
        registrar = self._registrar
        with registrar.attempt():
            # A watcher acts only on a new socket, so that is the one way to ask it again.
            latest = max(registrar.bound_at, registrar.registered_at, self._servicer.last_heard)
            if time.monotonic() - latest > _SILENT_SECONDS or not registrar.has_socket():
                await registrar.bind()
            with contextlib.suppress(FileNotFoundError):
                if registrar.has_new_kubelet():
                    await registrar.register(_send_registration)

    async def close(self) -> None:
        await self._registrar.unbind()

    def has_caller_beside(self) -> bool:
        return os.path.exists(self.directory / KUBELET_SOCKET)

    def _add_services(self, server: grpc.aio.Server) -> None:
        rpc.add_ResourcePluginServicer_to_server(self._servicer, server)  # type: ignore[arg-type]
        info = watcher.PluginInfo(type="ResourcePlugin", name=MEMORY, supported_versions=[VERSION])
        WatcherServicer(self._registrar, info, _explain_refusal).add_to(server)


async def _send_registration(channel: grpc.aio.Channel, endpoint: str) -> None:
    request = api.RegisterRequest(version=VERSION, endpoint=endpoint, resource_name=MEMORY, options=OPTIONS)
    stub: Any = rpc.RegistrationStub(channel)
    await stub.Register(request, timeout=_REGISTER_TIMEOUT)


def _explain_refusal(error: str) -> str:
    stock = " A stock kubelet has no QRM." if "no handler" in error else ""
    return f"it was refused with {quote(error[-80:])}.{stock}"
