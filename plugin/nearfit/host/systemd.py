"""Records a NUMA pin in systemd.

Otherwise systemd would clear the cpuset.mems of the pod's unit while the unit is idle.
"""

import contextlib
import socket
import time
from collections.abc import Set
from pathlib import Path
from typing import Any

from jeepney import DBusAddress, HeaderFields, Message, MessageType, Parser, Properties, new_method_call
from jeepney.auth import BEGIN, make_auth_external

from nearfit.model.errors import NearfitError, quote
from nearfit.model.units import NumaId

# This is the socket that systemctl uses. Unlike the system bus, it exists on every host that runs systemd.
SOCKET = "run/systemd/private"

_NAME = "org.freedesktop.systemd1"
_MANAGER = DBusAddress("/org/freedesktop/systemd1", _NAME, f"{_NAME}.Manager")


def set_allowed_memory_nodes(host_root: Path, cgroup: Path, nodes: Set[NumaId], seconds: float) -> None:
    """Sets AllowedMemoryNodes for as long as the cgroup's unit exists.

    It raises TimeoutError if that takes longer than `seconds`.
    """
    unit, mask = cgroup.name, sum(1 << node for node in nodes).to_bytes(max(nodes) // 8 + 1, "little")
    with socket.socket(socket.AF_UNIX) as stream:
        connection = _Connection(stream, host_root / SOCKET, seconds)
        properties = [("AllowedMemoryNodes", ("ay", mask))]
        connection.call(new_method_call(_MANAGER, "SetUnitProperties", "sba(sv)", (unit, True, properties)))
        [path] = connection.call(new_method_call(_MANAGER, "LoadUnit", "s", (unit,)))
        state = Properties(DBusAddress(path, _NAME, f"{_NAME}.Unit"))
        if connection.call(state.get("Transient"))[0][1]:
            return
        # The pod has just ended. systemd has created a new slice of that name, whose file and cgroup
        # would stay behind, and the cgroup would be mistaken for a running pod's.
        connection.call(new_method_call(_MANAGER, "RevertUnitFiles", "as", ([unit],)))
        if connection.call(state.get("ActiveState"))[0][1] == "inactive":
            with contextlib.suppress(OSError):
                cgroup.rmdir()


class _Connection:
    """A direct D-Bus connection to systemd.

    jeepney's own connections do not work here: they greet a bus daemon, which this socket lacks, and they
    have no timeout.
    """

    def __init__(self, stream: socket.socket, path: Path, seconds: float) -> None:
        self._stream, self._parser, self._serial = stream, Parser(), 0
        self._deadline = time.monotonic() + seconds
        self._timed().connect(str(path))
        # BEGIN is sent at once, as systemctl does, because systemd can miss a message that arrives with it.
        self._timed().sendall(b"\0" + make_auth_external() + BEGIN)
        answer = b""
        while not answer.endswith(b"\r\n"):
            answer += self._receive(1)
        if not answer.startswith(b"OK "):
            raise NearfitError("it refused the connection")

    def call(self, message: Message) -> Any:
        self._serial += 1
        self._timed().sendall(message.serialise(self._serial))
        while True:
            # This socket also carries all of systemd's signals.
            if (reply := self._parser.get_next_message()) is None:
                self._parser.add_data(self._receive())
            elif reply.header.fields.get(HeaderFields.reply_serial) == self._serial:
                if reply.header.message_type is MessageType.error:
                    raise NearfitError(f"it answered {quote(' '.join(map(str, reply.body)))}")
                return reply.body

    def _receive(self, size: int = 1 << 16) -> bytes:
        if not (data := self._timed().recv(size)):
            raise NearfitError("it closed the connection")
        return data

    def _timed(self) -> socket.socket:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        self._stream.settimeout(left)
        return self._stream
