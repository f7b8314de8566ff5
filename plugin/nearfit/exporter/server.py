"""Read-only HTTP: metrics and probes on a port, and the status on a socket in the state directory."""

import contextlib
import gzip
import http.client
import logging
import os
import socket
import socketserver
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any, NamedTuple

from nearfit.config.values import Address
from nearfit.core.errors import NearfitError

log = logging.getLogger(__name__)

NODE_SOCKET = "status.sock"
EXPORTER_SOCKET = "exporter.sock"
_REQUEST_TIMEOUT = 2
_REPLY_TIMEOUT = 10
_MOST_CLIENTS = 32
_WORTH_COMPRESSING = 4096


class Page(NamedTuple):
    body: bytes
    content_type: str = "text/plain; charset=utf-8"
    status: int = HTTPStatus.OK


Routes = Mapping[str, Callable[[], Page]]


def probe(faults: Callable[[], Sequence[str]]) -> Callable[[], Page]:
    def answer() -> Page:
        found = faults()
        status = HTTPStatus.SERVICE_UNAVAILABLE if found else HTTPStatus.OK
        return Page(("\n".join(found or ["ok"]) + "\n").encode(), status=status)

    return answer


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    allow_reuse_address = True
    request_queue_size = 64

    def __init__(self, family: socket.AddressFamily, address: Any, routes: Routes) -> None:
        self.address_family = family
        self.routes = routes
        self._clients = threading.Semaphore(_MOST_CLIENTS)
        super().__init__(address, _Handler)
        threading.Thread(target=self.serve_forever, args=(3600,), name="http", daemon=True).start()

    def server_bind(self) -> None:
        if self.address_family == socket.AF_INET6:
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        super().server_bind()

    def process_request(self, request: Any, client_address: Any) -> None:
        """Further clients wait in the kernel's queue, and cost this process nothing."""
        self._clients.acquire()
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        self._clients.release()
        super().shutdown_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError | TimeoutError):
            log.exception("an HTTP request failed")


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = _REQUEST_TIMEOUT

    def do_GET(self) -> None:
        self.connection.settimeout(_REPLY_TIMEOUT)
        routes = self.server.routes
        route = routes.get(self.path.partition("?")[0])
        page = route() if route else Page(f"Try {', '.join(routes)}\n".encode(), status=HTTPStatus.NOT_FOUND)
        self.send_response(page.status)
        self.send_header("Content-Type", page.content_type)
        body = page.body
        if len(body) > _WORTH_COMPRESSING and "gzip" in self.headers.get("Accept-Encoding", ""):
            body = gzip.compress(body, compresslevel=1)
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """Scrapes are not worth a line each."""


def serve_port(address: Address, routes: Routes) -> Address:
    """Returns the address in use, which tells the port when 0 was asked for."""
    ipv6 = ":" in address.host or (not address.host and socket.has_dualstack_ipv6())
    try:
        server = _Server(socket.AF_INET6 if ipv6 else socket.AF_INET, address, routes)
    except (OSError, UnicodeError, TypeError) as error:
        raise NearfitError(
            f"cannot listen on {address}: {error}. Choose another --metrics-address."
        ) from None
    return Address(address.host, server.server_address[1])


@contextlib.contextmanager
def _socket_path(file: Path) -> Iterator[str]:
    """A path that fits a socket's address however long the directory's is."""
    directory = os.open(file.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{directory}/{file.name}"
    finally:
        os.close(directory)


def serve_socket(file: Path, routes: Routes) -> None:
    file.unlink(missing_ok=True)
    with _socket_path(file) as path:
        _Server(socket.AF_UNIX, path, routes)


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
            raise ConnectionError(f"the answer was cut short: {error!r}") from None
