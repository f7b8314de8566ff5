"""Serving a plugin's socket, and registering it with the kubelet or another caller of its kind."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

import grpc

from nearfit.host.files import grpc_address
from nearfit.kubelet.calls import KubeletMetrics
from nearfit.kubelet.sockets import CHANNEL_OPTIONS, KUBELET_SOCKET, OUR_SOCKET, listener

log = logging.getLogger(__name__)

NEVER = float("-inf")
_CHECK_SOCKET_EVERY = 0.01


class Registrar:
    """It knows how to register. Each API has its own rules for when, and those are in its front end."""

    def __init__(
        self,
        directory: Path,
        resource: str,
        metrics: KubeletMetrics,
        *,
        socket_name: Callable[[], str],
        add_services: Callable[[grpc.aio.Server], object],
        caller: str = "the kubelet",
        failure_level: int = logging.INFO,
    ) -> None:
        self.directory = directory
        self.failure = ""
        self.bound_at = self.registered_at = NEVER
        self._resource, self._metrics = resource, metrics
        self._socket_name, self._add_services = socket_name, add_services
        self._caller, self._failure_level = caller, failure_level
        self._bound: tuple[grpc.aio.Server, Path] | None = None
        self._registered_with: tuple[int, int] | None = None

    @property
    def is_serving(self) -> bool:
        return self._bound is not None

    def has_socket(self) -> bool:
        """A starting kubelet deletes the sockets in its directory, and we are not told."""
        return self._bound is not None and os.path.exists(self._bound[1])

    def has_new_kubelet(self) -> bool:
        """Raises FileNotFoundError if the directory has no kubelet.sock."""
        return self._kubelet_identity() != self._registered_with

    def forget_kubelet(self) -> None:
        self._registered_with = None

    async def bind(self) -> None:
        await self.unbind()
        path = self.directory / self._socket_name()
        self.directory.mkdir(parents=True, exist_ok=True)
        # We hold the lock on the state directory, so a socket of that name belongs to a dead instance.
        path.unlink(missing_ok=True)
        server = grpc.aio.server()
        self._add_services(server)
        server.add_insecure_port(grpc_address(path))
        self._bound, self.bound_at, self._registered_with = (server, path), time.monotonic(), None
        await server.start()

    async def unbind(self) -> None:
        bound, self._bound = self._bound, None
        if bound:
            await bound[0].stop(None)
            with contextlib.suppress(OSError):
                bound[1].unlink()

    async def register(self, send: Callable[[grpc.aio.Channel, str], Awaitable[object]]) -> None:
        """`send` makes the API's own Register call, given a channel to kubelet.sock and our socket's name."""
        self.registered_at = NEVER
        path, kubelet = self.directory / KUBELET_SOCKET, self._kubelet_identity()
        # A starting kubelet deletes our socket before it listens, so we make ours only after that.
        # Given a socket that is gone, it dials for 10 s, and fails pods meanwhile.
        if listener(path) is None:
            raise ConnectionRefusedError(f"nothing listens on {path}")
        if not self.has_socket():
            await self.bind()
        assert self._bound
        async with grpc.aio.insecure_channel(grpc_address(path), options=CHANNEL_OPTIONS) as channel:
            call = asyncio.ensure_future(send(channel, self._bound[1].name))
            try:
                while not (await asyncio.wait([call], timeout=_CHECK_SOCKET_EVERY))[0]:
                    if not self.has_socket():
                        raise FileNotFoundError(
                            f"our socket was deleted while {self._caller} was dialling it"
                        )
                call.result()
            finally:
                call.cancel()
        self._registered_with = kubelet
        self.succeed()

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """An error inside becomes `failure`, and goes no further."""
        try:
            yield
        except (grpc.aio.AioRpcError, OSError, RuntimeError) as error:
            self.forget_kubelet()
            self.fail(str(error.details() if isinstance(error, grpc.aio.AioRpcError) else error))

    def succeed(self) -> None:
        self.registered_at, self.failure = time.monotonic(), ""
        self._metrics.registrations.labels(self._resource).inc()
        fields = {"event": "Registered", "resource": self._resource}
        log.info("registered %s with %s", self._resource, self._caller, extra=fields)

    def fail(self, cause: str) -> None:
        # An error can name our socket, and each attempt may have a new one.
        if OUR_SOCKET.sub("", cause) != OUR_SOCKET.sub("", self.failure):
            log.log(self._failure_level, "waiting to register %s: %s", self._resource, cause)
        self.failure = cause

    def _kubelet_identity(self) -> tuple[int, int]:
        status = os.stat(self.directory / KUBELET_SOCKET)
        return status.st_ino, status.st_ctime_ns
