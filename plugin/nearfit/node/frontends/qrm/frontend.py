"""Serving QRM: taking over from Katalyst's plugin, and staying registered."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Mapping

from nearfit.config.knobs import KnobRule
from nearfit.config.qrm import QrmSettings
from nearfit.kube.pods import NodePods
from nearfit.kubelet.calls import KubeletMetrics
from nearfit.kubelet.sockets import check_length, listener, watch_sockets
from nearfit.model.errors import NearfitError
from nearfit.node.frontends.qrm import katalyst
from nearfit.node.frontends.qrm.endpoint import SOCKET, QrmEndpoint
from nearfit.node.frontends.qrm.reconciler import QrmReconciler
from nearfit.node.frontends.qrm.requests import Reader
from nearfit.node.frontends.qrm.servicer import QrmServicer
from nearfit.node.manager.manager import ResourceManager
from nearfit.node.manager.protocols import Frontend
from nearfit.placement.qrm.names import MEMORY

log = logging.getLogger(__name__)

_KATALYSTS_SOCKET = "qrm_memory_plugin_dynamic.sock"
_WATCHED = ("plugins_registry", "plugin-socks")
_WAIT_FOR_WATCHER = 2.0
_SETTLED_PAUSE, _UNSETTLED_PAUSE = 5.0, 0.25


def katalyst_serves(settings: QrmSettings) -> bool:
    """Katalyst's plugin listens in a caller's watched directory, which is a sibling of ours."""
    directories = {settings.qrm_dir, *(settings.qrm_dir.parent / name for name in _WATCHED)}
    return any(listener(directory / _KATALYSTS_SOCKET) is not None for directory in directories)


class QrmFrontend(Frontend):
    def __init__(
        self,
        settings: QrmSettings,
        knobs: Mapping[str, KnobRule],
        manager: ResourceManager,
        reconciler: QrmReconciler,
        metrics: KubeletMetrics,
        pods: NodePods | None,
    ) -> None:
        """`pods` is given only if they may also ask for slices."""
        self._settings, self._manager = settings, manager
        servicer = QrmServicer(Reader(settings, knobs), manager, reconciler, metrics, pods)
        self._callers = metrics.watchers.labels(MEMORY)
        self._main = QrmEndpoint(settings.qrm_dir, servicer)
        self._spare = (
            None
            if settings.qrm_socket_dir
            else QrmEndpoint(settings.kubelet_dir / "resource-plugins", servicer)
        )
        self._endpoints = [self._main, *filter(None, [self._spare])]
        check_length(settings.qrm_dir / SOCKET, "--qrm-socket-dir")
        self._wake = asyncio.Event()
        self._serving_since = 0.0
        self._obstacle = ""
        self._must_take_over = katalyst_serves(settings)
        if not self._must_take_over:
            self._take_over()

    def not_ready(self) -> list[str]:
        is_in_use = any(endpoint.is_in_use for endpoint in self._endpoints)
        return [self._obstacle] if self._obstacle else [] if is_in_use else [self._main.not_ready_reason]

    async def run(self) -> None:
        """Runs until it is cancelled."""
        watching = asyncio.create_task(watch_sockets(self._main.directory, self._wake.set))
        try:
            while True:
                self._wake.clear()
                await self._step()
                self._callers.set(not self.not_ready())
                with contextlib.suppress(TimeoutError):
                    is_settled = self._main.is_in_use and not self._obstacle
                    async with asyncio.timeout(_SETTLED_PAUSE if is_settled else _UNSETTLED_PAUSE):
                        await self._wake.wait()
        finally:
            watching.cancel()
            for endpoint in self._endpoints:
                await endpoint.close()

    async def _step(self) -> None:
        if katalyst_serves(self._settings):
            # If our socket is there it stays: its removal would make the caller drop Katalyst's plugin.
            self._must_take_over = True
            self._set_obstacle(
                "Katalyst's own memory plugin is running. nearfit takes over when that has stopped."
            )
            return
        if self._must_take_over:
            try:
                await self._manager.call(self._take_over)
            except NearfitError as error:
                self._set_obstacle(str(error))
                return
            self._must_take_over = False
            # The caller dropped whichever plugin had the name, and learns only of a new socket.
            for endpoint in self._endpoints:
                await endpoint.close()
        self._obstacle, self._serving_since = "", self._serving_since or time.monotonic()
        await self._main.keep_registered()
        if spare := self._spare:
            is_needed = (
                not self._main.is_in_use and time.monotonic() - self._serving_since > _WAIT_FOR_WATCHER
            )
            if is_needed and spare.has_caller_beside():
                await spare.keep_registered()

    def _set_obstacle(self, text: str) -> None:
        if text != self._obstacle:
            log.warning("%s", text)
        self._obstacle = text

    def _take_over(self) -> None:
        self._manager.update(lambda transaction: katalyst.take_over(transaction, self._settings))
