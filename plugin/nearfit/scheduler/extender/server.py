"""The extender's server. It can bind any pod anywhere, so callers need loopback or a client certificate."""

import asyncio
import contextlib
import ipaddress
import socket
import ssl
from collections.abc import Iterable
from functools import partial
from http import HTTPStatus
from weakref import WeakValueDictionary

from aiohttp import web
from aiohttp.typedefs import Handler

from nearfit.config.scheduler import SchedulerSettings
from nearfit.config.values import Address
from nearfit.model.errors import NearfitError
from nearfit.runtime.connections import MOST_WAITING, Deadlines, accept, hang_up, listen
from nearfit.scheduler.extender.handlers import LARGEST_BODY

_FLAGS = "--tls-cert, --tls-key and --tls-client-ca"
REQUEST_SECONDS = 10
# This is longer than the 90 s after which kube-scheduler closes an idle connection itself.
_IDLE_SECONDS = 120
# The event loop keeps only weak references to its tasks.
_accepting: set[asyncio.Task[None]] = set()


def tls_of(settings: SchedulerSettings) -> ssl.SSLContext | None:
    cert, key, authority = settings.tls_cert, settings.tls_key, settings.tls_client_ca
    if not (cert or key or authority):
        if _is_loopback(settings.listen.host):
            return None
        raise NearfitError(
            f"--listen {settings.listen} would let others bind pods. Use 127.0.0.1, or give {_FLAGS}."
        )
    if not (cert and key and authority):
        raise NearfitError(f"TLS needs all of {_FLAGS}. Give the rest.")
    try:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=authority)
        context.load_cert_chain(cert, key, password="")
    except OSError as error:
        raise NearfitError(f"cannot load {_FLAGS}: {error.strerror}. Each must be a PEM file.") from None
    context.verify_mode = ssl.CERT_REQUIRED
    return context


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class _Site:
    """A connection has a deadline, except while a request that has arrived in full is being answered."""

    def __init__(self, routes: Iterable[web.RouteDef], tls: ssl.SSLContext | None) -> None:
        app = web.Application(client_max_size=LARGEST_BODY, middlewares=[self._handle])
        app.add_routes(routes)
        self.runner = web.AppRunner(app, access_log=None)
        self._tls = tls
        self._deadlines = Deadlines(MOST_WAITING)
        self._connections = WeakValueDictionary[int, socket.socket]()
        """The key is the id of aiohttp's protocol object, which cannot be weakly referenced itself."""

    async def serve(self, connection: socket.socket) -> None:
        assert self.runner.server
        protocol = self.runner.server()
        self._connections[id(protocol)] = connection
        self._wait_for(connection, REQUEST_SECONDS)
        with contextlib.suppress(OSError):
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: protocol, connection, ssl=self._tls
            )

    def _wait_for(self, connection: socket.socket, seconds: float) -> None:
        self._deadlines.set(connection, seconds, partial(hang_up, connection))

    @web.middleware
    async def _handle(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        connection, is_answered = self._connections.get(id(request.protocol)), False
        if connection is None:
            return web.Response(status=HTTPStatus.REQUEST_TIMEOUT)
        self._wait_for(connection, REQUEST_SECONDS)
        request.content.on_eof(lambda: None if is_answered else self._deadlines.clear(connection))
        try:
            return await handler(request)
        except ConnectionError:
            return web.Response(status=HTTPStatus.REQUEST_TIMEOUT)
        finally:
            is_answered = True
            self._wait_for(connection, _IDLE_SECONDS)


async def serve(
    address: Address, routes: Iterable[web.RouteDef], tls: ssl.SSLContext | None = None
) -> Address:
    try:
        listener = listen(address)
    except (OSError, UnicodeError, TypeError) as error:
        raise NearfitError(f"cannot listen on {address}: {error}. Choose another address.") from None
    site = _Site(routes, tls)
    await site.runner.setup()
    _accepting.add(asyncio.create_task(accept(listener, site.serve)))
    return Address(address.host, listener.getsockname()[1])
