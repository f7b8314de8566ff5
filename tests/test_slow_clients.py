"""Slow and stuck HTTP clients, on loopback, against each server that has probes."""

import contextlib
import json
import re
import resource
import socket
import threading
from urllib.parse import urlsplit

import psutil
import pytest

from nearfit.config.values import Address
from nearfit.runtime import http
from nearfit.runtime.connections import MOST_WAITING
from nearfit.runtime.http import MOST_ANSWERS, Response, probe, serve_port
from tests.support.waiting import eventually

OPEN_FILES = MOST_WAITING + 128
OPENINGS = [
    b"",
    b"GET /metr",
    b"GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n",
    b"POST /filter HTTP/1.1\r\nHost: a\r\nContent-Length: 100\r\n\r\n{",
]


@pytest.fixture
def connect():
    with contextlib.ExitStack() as stack:

        def connect(port, opening):
            client = stack.enter_context(socket.socket())
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            client.settimeout(20)
            client.connect(("127.0.0.1", port))
            client.sendall(opening)
            return client

        yield connect


def read_all(client):
    with client.makefile("rb") as stream:
        return stream.read()


def ask(connect, port, request):
    head, _, body = read_all(connect(port, request + b"\r\n\r\n")).partition(b"\r\n\r\n")
    return int(head.split()[1]), body


@pytest.fixture
def start(request, api_server):
    def start(command):
        if command in ("node", "exporter"):
            rig = request.getfixturevalue("rig")
            return (rig.start if command == "node" else rig.start_exporter)().ready()
        return request.getfixturevalue(f"start_{command}")(api_server.env).ready()

    return start


@pytest.mark.parametrize("command", ["node", "exporter", "scheduler", "ray_exporter"])
def test_probes_are_answered_beside_more_stuck_clients_than_the_process_may_have_files(
    start, connect, command
):
    service = start(command)
    port = urlsplit(service.url()).port
    psutil.Process(service.child.pid).rlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))

    stuck = [connect(port, OPENINGS[number % len(OPENINGS)]) for number in range(2 * OPEN_FILES)]

    assert [ask(connect, port, b"GET %b HTTP/1.0" % route)[0] for route in (b"/healthz", b"/readyz")] == [
        200
    ] * 2
    # The answers did not wait for the deadlines: this silent client is still connected.
    stuck[-len(OPENINGS)].setblocking(False)
    with pytest.raises(BlockingIOError):
        stuck[-len(OPENINGS)].recv(1)


@pytest.mark.parametrize("command", ["exporter", "scheduler"])
def test_a_client_that_keeps_sending_a_byte_at_a_time_is_dropped(start, connect, command):
    client = connect(urlsplit(start(command).url()).port, b"GET /metrics HTTP/1.1\r\nX-Slow: ")

    def is_dropped():
        try:
            client.send(b"x")
        except ConnectionError:
            return True
        return False

    eventually(is_dropped, 30)


def test_a_stuck_route_and_clients_that_never_read_hold_up_no_probe_and_are_bounded(connect, tasks):
    release, large = threading.Event(), b"x" * (8 << 20)
    routes = {
        "/large": lambda _: Response([large]),
        "/readyz": probe(lambda: [str(release.wait(60))]),
        "/healthz": probe(list),
    }
    port = serve_port(Address("127.0.0.1", 0), routes, tasks).port
    try:
        waiting = [connect(port, b"GET /readyz HTTP/1.0\r\n\r\n") for _ in range(MOST_WAITING + 1)]
        readers = [connect(port, b"GET /large HTTP/1.0\r\n\r\n") for _ in range(MOST_ANSWERS + 1)]

        assert ask(connect, port, b"GET /healthz HTTP/1.0") == (200, b"ok\n")
        assert read_all(waiting[0]) == b""
        assert len(large) < len(read_all(readers[-1]))
        assert len(read_all(readers[0])) < len(large)
        release.set()
        assert all(read_all(client).startswith(b"HTTP/1.0 503") for client in waiting[1:])
    finally:
        release.set()


@pytest.mark.parametrize(
    ("request_", "status", "body"),
    [
        (b"GET /page?x=1 HTTP/1.1\r\nHost: a", 200, b"x{5000}"),
        (b"HEAD /page HTTP/1.1", 200, b""),
        (b"GET /\xff HTTP/1.1", 404, b"Try /page\n"),
        (b"DELETE /page HTTP/1.1", 501, b"Use GET or HEAD.\n"),
        (b"\x16\x03\x01", 400, b"This is not an HTTP/1 request.\n"),
        (
            b"GET /page HTTP/1.1\r\nX: " + b"x" * http._LONGEST_HEAD,
            431,
            b"A request may have 16384 bytes.\n",
        ),
    ],
    ids=["query", "head", "unknown", "method", "tls", "long"],
)
def test_each_request_gets_its_status(connect, tasks, request_, status, body):
    port = serve_port(Address("127.0.0.1", 0), {"/page": lambda _: Response([b"x" * 5000])}, tasks).port
    found = ask(connect, port, request_)
    assert found[0] == status and re.fullmatch(body, found[1])


@pytest.mark.parametrize(
    ("headers", "seen"),
    [
        (b"Host: a", ["", False]),
        (b"accept:a/b;q=1\r\nX-Accept:c\r\nAccept:d/e\r\naccept-encoding: br, gzip", ["a/b;q=1,d/e", True]),
    ],
)
def test_a_route_learns_what_the_client_accepts(connect, tasks, headers, seen):
    routes = {"/page": lambda request: Response.json([request.accept, request.accepts_gzip])}
    port = serve_port(Address("127.0.0.1", 0), routes, tasks).port
    assert json.loads(ask(connect, port, b"GET /page HTTP/1.1\r\n" + headers)[1]) == seen
