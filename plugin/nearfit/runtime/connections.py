"""Accepts connections in such a way that slow or silent clients cannot keep others out."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Coroutine

from nearfit.config.values import Address

MOST_WAITING = 256
BACKLOG = 1024
_ACCEPTED_AT_ONCE = 16
_PAUSE_AFTER_ERROR = 0.1


class Deadlines:
    """A bounded set of waiting connections. Each is dropped at its deadline, or sooner if the set is full."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._waiting: dict[socket.socket, tuple[asyncio.TimerHandle, Callable[[], object]]] = {}

    def set(self, connection: socket.socket, seconds: float, drop: Callable[[], object]) -> None:
        self.clear(connection)
        if len(self._waiting) >= self._most:
            for closed in [other for other in self._waiting if other.fileno() < 0]:
                self.clear(closed)
        if len(self._waiting) >= self._most:
            self._drop(next(iter(self._waiting)))
        timer = asyncio.get_running_loop().call_later(seconds, self._drop, connection)
        self._waiting[connection] = timer, drop

    def clear(self, connection: socket.socket) -> None:
        if found := self._waiting.pop(connection, None):
            found[0].cancel()

    def _drop(self, connection: socket.socket) -> None:
        _, drop = self._waiting[connection]
        self.clear(connection)
        drop()


def listen(address: Address) -> socket.socket:
    """If the address has no host, this listens on every IPv4 and IPv6 address."""
    both = (not address.host or address.host == "::") and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in address.host else socket.AF_INET
    return socket.create_server(address, family=family, backlog=BACKLOG, dualstack_ipv6=both)


async def accept(
    listener: socket.socket, serve: Callable[[socket.socket], Coroutine[None, None, None]]
) -> None:
    """Accepts connections until it is cancelled, and serves each in a task of its own."""
    loop, tasks = asyncio.get_running_loop(), set[asyncio.Task[None]]()
    listener.setblocking(False)
    while True:
        try:
            for _ in range(_ACCEPTED_AT_ONCE):
                connection, _ = await loop.sock_accept(listener)
                tasks.add(task := loop.create_task(serve(connection)))
                task.add_done_callback(tasks.discard)
        except OSError:
            await asyncio.sleep(_PAUSE_AFTER_ERROR)
        # Accepting never yields while clients are queued, so this lets the accepted connections be read.
        await asyncio.sleep(0)


def hang_up(connection: socket.socket) -> None:
    """Shuts the connection down. The task that uses it then sees a disconnect, and closes it."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
