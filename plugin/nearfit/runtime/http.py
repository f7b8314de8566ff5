"""The read-only HTTP server. Metrics and probes are on a port, and the status is on a Unix socket."""

import asyncio
import contextlib
import http.client
import logging
import os
import re
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

import msgspec

from nearfit.config.values import Address
from nearfit.model.errors import NearfitError
from nearfit.runtime.connections import MOST_WAITING, Deadlines, accept, listen
from nearfit.runtime.tasks import TaskRunner

log = logging.getLogger(__name__)

NODE_SOCKET = "status.sock"
EXPORTER_SOCKET = "exporter.sock"
REQUEST_SECONDS = 5
MOST_ANSWERS = 32
"""The limit is for each route. A response stays in memory until its client has read it."""
_REPLY_SECONDS = 30
_LONGEST_HEAD = 16384
_LONGEST_COPIED = 1 << 16
_END_OF_HEAD = re.compile(rb"\n\r?\n")
_REQUEST_LINE = re.compile(rb"([A-Z]+) (\S+) HTTP/1\.[01]\r?\n")
_ACCEPT = re.compile(rb"^accept:([^\r\n]*)", re.IGNORECASE | re.MULTILINE)
_ACCEPTS_GZIP = re.compile(rb"^accept-encoding:.*gzip", re.IGNORECASE | re.MULTILINE)


class Request(NamedTuple):
    accept: str = ""
    """The value of the Accept header."""
    accepts_gzip: bool = False
    received: float = 0
    """When the request arrived, by the monotonic clock. It may have waited in its route's queue since."""


class Response(NamedTuple):
    body: Sequence[bytes]
    """The parts are sent in turn, so that responses can share large ones without a copy."""
    content_type: str = "text/plain; charset=utf-8"
    status: int = HTTPStatus.OK
    is_gzipped: bool = False

    @classmethod
    def json(cls, value: object) -> "Response":
        return cls([msgspec.json.encode(value)], "application/json")


Handler = Callable[[Request], Response]
Routes = Mapping[str, Handler]


def probe(faults: Callable[[], Sequence[str]]) -> Handler:
    def answer(_: Request) -> Response:
        found = faults()
        status = HTTPStatus.SERVICE_UNAVAILABLE if found else HTTPStatus.OK
        return Response([("\n".join(found or ["ok"]) + "\n").encode()], status=status)

    return answer


class _Server:
    """One thread does all the reading and writing, so a slow client holds nothing but its connection.

    Each route is computed on a thread of its own, so that a probe never queues behind a scrape.
    """

    def __init__(self, listener: socket.socket, routes: Routes, tasks: TaskRunner) -> None:
        self._routes = routes
        self._reading = Deadlines(MOST_WAITING)
        self._queued = defaultdict[str, Deadlines](lambda: Deadlines(MOST_WAITING))
        self._answering = defaultdict[str, Deadlines](lambda: Deadlines(MOST_ANSWERS))
        self._threads = defaultdict[str, ThreadPoolExecutor](lambda: tasks.pool("http route"))
        tasks.start_loop("http", accept(listener, self._serve))

    async def _serve(self, connection: socket.socket) -> None:
        loop, task, deadlines = asyncio.get_running_loop(), asyncio.current_task(), self._reading
        assert task
        try:
            deadlines.set(connection, REQUEST_SECONDS, task.cancel)
            head = b""
            while not _END_OF_HEAD.search(head) and len(head) <= _LONGEST_HEAD:
                if not (more := await loop.sock_recv(connection, _LONGEST_HEAD)):
                    return
                head += more
            route, answer = self._route(head)
            deadlines.clear(connection)
            deadlines = self._queued[route]
            deadlines.set(connection, _REPLY_SECONDS, task.cancel)
            response = await loop.run_in_executor(self._threads[route], answer, _parse(head))
            deadlines.clear(connection)
            deadlines = self._answering[route]
            deadlines.set(connection, _REPLY_SECONDS, task.cancel)
            for part in _serialize(response, with_body=not head.startswith(b"HEAD ")):
                await loop.sock_sendall(connection, part)
        except ConnectionError:
            pass
        except Exception:
            log.exception("an HTTP request failed")
        finally:
            deadlines.clear(connection)
            connection.close()

    def _route(self, head: bytes) -> tuple[str, Handler]:
        """Returns the route and its handler. The route is empty if the request is rejected."""
        request = _REQUEST_LINE.match(head)
        if len(head) > _LONGEST_HEAD:
            status = HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE
            text = f"A request may have {_LONGEST_HEAD} bytes."
        elif not request:
            status, text = HTTPStatus.BAD_REQUEST, "This is not an HTTP/1 request."
        elif request[1] not in (b"GET", b"HEAD"):
            status, text = HTTPStatus.NOT_IMPLEMENTED, "Use GET or HEAD."
        elif answer := self._routes.get(route := request[2].decode("latin-1").partition("?")[0]):
            return route, answer
        else:
            status, text = HTTPStatus.NOT_FOUND, f"Try {', '.join(self._routes)}"
        return "", lambda _: Response([f"{text}\n".encode()], status=status)


def _parse(head: bytes) -> Request:
    accept = b",".join(_ACCEPT.findall(head)).decode("latin-1")
    return Request(accept, bool(_ACCEPTS_GZIP.search(head)), time.monotonic())


def _serialize(response: Response, *, with_body: bool) -> list[bytes]:
    length = sum(map(len, response.body))
    lines = [
        f"HTTP/1.0 {response.status:d} {HTTPStatus(response.status).phrase}",
        f"Content-Type: {response.content_type}",
        *(["Content-Encoding: gzip"] if response.is_gzipped else []),
        f"Content-Length: {length}",
    ]
    parts = ["\r\n".join([*lines, "", ""]).encode(), *(response.body if with_body else ())]
    # Many small writes would cost more than one copy.
    return parts if length > _LONGEST_COPIED else [b"".join(parts)]


def serve_port(address: Address, routes: Routes, tasks: TaskRunner) -> Address:
    """Returns the address in use, which has the real port if port 0 was requested."""
    try:
        listener = listen(address)
    except (OSError, UnicodeError, TypeError) as error:
        raise NearfitError(
            f"cannot listen on {address}: {error}. Choose another --metrics-address."
        ) from None
    _Server(listener, routes, tasks)
    return Address(address.host, listener.getsockname()[1])


@contextlib.contextmanager
def _socket_path(file: Path) -> Iterator[str]:
    """Yields a path that fits in a socket's address, however long the directory's own path is."""
    directory = os.open(file.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{directory}/{file.name}"
    finally:
        os.close(directory)


def serve_socket(file: Path, routes: Routes, tasks: TaskRunner) -> None:
    file.unlink(missing_ok=True)
    with _socket_path(file) as path:
        _Server(socket.create_server(path, family=socket.AF_UNIX), routes, tasks)


def ask_socket(file: Path, route: str) -> bytes:
    with socket.socket(socket.AF_UNIX) as connection, _socket_path(file) as path:
        connection.settimeout(3)
        connection.connect(path)
        connection.sendall(f"GET {route} HTTP/1.0\r\n\r\n".encode())
        try:
            with http.client.HTTPResponse(connection) as response:
                response.begin()
                return response.read()
        except http.client.HTTPException as error:
            raise ConnectionError(f"the response was incomplete: {error!r}") from None
