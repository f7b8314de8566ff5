"""The kubelet's directory of plugin sockets, and our names in it."""

import asyncio
import logging
import os
import re
import secrets
import socket
import struct
from collections.abc import Callable
from pathlib import Path

from asyncinotify import Inotify, Mask

from nearfit.host.files import list_names
from nearfit.model.errors import NearfitError
from nearfit.model.names import ID_PREFIX

log = logging.getLogger(__name__)

# A shared connection would carry its reconnect backoff from the dead kubelet over to the new one.
CHANNEL_OPTIONS = [("grpc.use_local_subchannel_pool", 1), ("grpc.default_authority", "localhost")]
KUBELET_SOCKET = "kubelet.sock"
OUR_SOCKET = re.compile(r"nearfit-[a-z]{3}-[0-9a-f]{6}\.sock")

_LONGEST_SOCKET_PATH = 107


def socket_name(resource: str) -> str:
    """No name is used twice, so that an exiting instance cannot remove its successor's socket."""
    return f"nearfit-{ID_PREFIX[resource]}-{secrets.token_hex(3)}.sock"


def check_directory(directory: Path) -> None:
    if not directory.is_dir() or not os.access(directory, os.W_OK):
        raise NearfitError(
            f"{directory} is not a writable directory. "
            "Point --kubelet-dir at the kubelet's root, or set --device-plugin-dir, and run as root."
        )
    check_length(directory / socket_name(next(iter(ID_PREFIX))), "--kubelet-dir")


def check_length(path: Path, flag: str) -> None:
    if len(os.fsencode(path)) > _LONGEST_SOCKET_PATH:
        raise NearfitError(
            f"a socket in {path.parent} would pass the limit of {_LONGEST_SOCKET_PATH} bytes. "
            f"Mount it at a shorter {flag}."
        )


def remove_dead_sockets(directory: Path) -> None:
    """Call it only with the state directory's lock held. Any socket of ours is then a dead instance's."""
    for name in filter(OUR_SOCKET.fullmatch, list_names(directory)):
        (directory / name).unlink(missing_ok=True)


def listener(path: Path) -> int | None:
    """The PID behind a socket, 0 if it cannot be told, or None if nothing listens there."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except BlockingIOError:
            return 0
        except OSError:
            return None
        return int(struct.unpack("3i", probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0])


async def watch_sockets(directory: Path, on_change: Callable[[], None]) -> None:
    """Runs until it is cancelled. While inotify is unavailable, it reports a change every 50 ms."""
    warned = False
    while True:
        try:
            with Inotify() as inotify:
                inotify.add_watch(directory, Mask.CREATE | Mask.DELETE | Mask.MOVE)
                async for event in inotify:
                    if Mask.IGNORED in event.mask:
                        break
                    if event.name is None or event.name.suffix == ".sock":
                        on_change()
        except OSError as error:
            if not warned and not isinstance(error, FileNotFoundError):
                warned = True
                log.warning(
                    "cannot watch %s (%s), so it is polled instead. Raise fs.inotify.max_user_instances.",
                    directory,
                    error.strerror,
                )
        on_change()
        await asyncio.sleep(0.05)
