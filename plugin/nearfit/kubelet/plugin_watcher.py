"""Registering through the kubelet's plugin watcher, which calls each new socket in its directory."""

from collections.abc import Callable

import grpc

from nearfit._proto.pluginregistration import api_pb2 as api
from nearfit._proto.pluginregistration import api_pb2_grpc as rpc
from nearfit.kubelet.calls import Context
from nearfit.kubelet.registrar import NEVER, Registrar


class WatcherServicer:
    def __init__(self, registrar: Registrar, info: api.PluginInfo, explain: Callable[[str], str]) -> None:
        """`explain` turns the watcher's refusal into the cause that the operator is told."""
        self._registrar, self._info, self._explain = registrar, info, explain

    def add_to(self, server: grpc.aio.Server) -> None:
        rpc.add_RegistrationServicer_to_server(self, server)  # type: ignore[arg-type]

    async def GetInfo(self, request: api.InfoRequest, context: Context) -> api.PluginInfo:
        return self._info

    async def NotifyRegistrationStatus(
        self, status: api.RegistrationStatus, context: Context
    ) -> api.RegistrationStatusResponse:
        if status.plugin_registered:
            self._registrar.succeed()
        else:
            self._registrar.registered_at = NEVER
            self._registrar.fail(self._explain(status.error))
        return api.RegistrationStatusResponse()
