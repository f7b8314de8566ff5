"""The informer: a local copy of one collection of the API server, kept current by a watch."""

import contextlib
import random
import socket
import time
from collections.abc import Callable, Hashable
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from http import HTTPStatus
from typing import Generic, TypeVar

import msgspec

from nearfit.kube.client import ApiServer, Forbidden, NotFound, Versioned
from nearfit.kube.nesting import read_any_depth
from nearfit.model.errors import NearfitError
from nearfit.runtime.tasks import TaskRunner

_WATCH_SECONDS = 50
_SHORTEST_PAUSE = 0.2
_LONGEST_PAUSE = 5.0

_Key = TypeVar("_Key", bound=Hashable)
_Item = TypeVar("_Item")


class _Status(msgspec.Struct):
    code: int = 0


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


@dataclass
class Informer(Generic[_Key, _Item]):
    """Lists, then watches. After any break it lists again, because a resumed watch can miss a deletion."""

    server: ApiServer
    path: str
    read: Callable[[msgspec.Raw], _Item]
    key: Callable[[_Item], _Key]
    _: KW_ONLY
    field_selector: str = ""
    label_selector: str = ""
    optional: bool = False
    """A kind that the server does not have then counts as empty, until it appears."""
    on_change: Callable[[_Item, bool], object] = lambda item, deleted: None
    """Gets each listed or changed object, and True if it was deleted, also while the watch was broken."""
    run_update: Callable[[Callable[[], None]], object] = lambda update: update()
    """Runs each update of `items` with its calls of `on_change`: on an event loop, say, or under a lock."""

    items: dict[_Key, _Item] = field(default_factory=dict, init=False)
    """Other threads may look up a key, and must copy it before they iterate."""
    has_synced: bool = field(default=False, init=False)
    """Whether the first list has been applied."""
    error: str = field(default="", init=False)
    is_forbidden: bool = field(default=False, init=False)
    is_absent: bool = field(default=False, init=False)
    _heard: float = field(default=0, init=False)
    _connection: socket.socket | None = field(default=None, init=False)

    @property
    def is_current(self) -> bool:
        return self.has_synced and not self.error

    @property
    def age(self) -> float:
        """The seconds since the server last answered, if it has failed since."""
        return time.monotonic() - self._heard if self.error else 0

    def start(self, tasks: TaskRunner) -> None:
        tasks.on_stop(self._interrupt)
        tasks.start(f"informer {self.path}", partial(self._run, tasks))

    def list_once(self) -> str:
        """Returns the resource version to watch from, which is empty if the kind is absent."""
        try:
            items, version = self.server.list_all(
                self.path, self.field_selector, self.read, self.label_selector
            )
        except NotFound:
            if not self.optional:
                raise
            items, version = [], ""
        self.is_absent, self._heard = not version, time.monotonic()
        self.run_update(partial(self._replace, items))
        return version

    def _replace(self, items: list[_Item]) -> None:
        before, self.items = self.items, {self.key(item): item for item in items}
        for key, item in before.items():
            if key not in self.items:
                self.on_change(item, True)
        for item in items:
            self.on_change(item, False)
        self.has_synced = True

    def _change(self, item: _Item, deleted: bool) -> None:
        if deleted:
            self.items.pop(self.key(item), None)
        else:
            self.items[self.key(item)] = item
        self.on_change(item, deleted)

    def _run(self, tasks: TaskRunner) -> None:
        pause, version = 0.0, ""
        # The pauses vary, or every node would list at once when the API server returns.
        while tasks.sleep(pause * random.uniform(0.5, 1)):
            began = time.monotonic()
            try:
                if not version:
                    version = self.list_once()
                    self.error = ""
                version = version and self._watch(version, tasks)
                self._heard = time.monotonic()
            except (NearfitError, msgspec.DecodeError) as error:
                self.error, self.is_forbidden, version = str(error), isinstance(error, Forbidden), ""
            has_lasted = time.monotonic() - began > _LONGEST_PAUSE
            pause = _SHORTEST_PAUSE if has_lasted else min(2 * pause + _SHORTEST_PAUSE, _LONGEST_PAUSE)

    def _interrupt(self) -> None:
        if self._connection:
            with contextlib.suppress(OSError):
                self._connection.shutdown(socket.SHUT_RDWR)

    def _watch(self, version: str, tasks: TaskRunner) -> str:
        """The version to resume from; empty if the server has forgotten it."""
        params = {
            "fieldSelector": self.field_selector,
            "labelSelector": self.label_selector,
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": version,
            "timeoutSeconds": _WATCH_SECONDS,
        }
        # The read timeout ends a connection that died silently.
        options = {"params": params, "timeout": (10, _WATCH_SECONDS + 10)}
        with self.server.request(
            f"watch {self.path.rpartition('/')[2]}", "GET", self.path, **options
        ) as response:
            self._connection, pending = response.extensions["network_stream"].get_extra_info("socket"), b""
            # Lines are split as bytes, because str.splitlines also breaks at characters in annotations.
            for chunk in response.iter_bytes() if tasks.is_running else ():
                self._heard = time.monotonic()
                *lines, pending = (pending + chunk).split(b"\n")
                for line in filter(None, lines):
                    if not (version := read_any_depth(self._apply, line)):
                        return ""
        return version

    def _apply(self, line: bytes | bytearray) -> str:
        """Applies one watch event. Returns its version, or nothing if the server has forgotten ours."""
        event = msgspec.json.decode(line, type=_Event)
        if event.type == "ERROR":
            code = msgspec.json.decode(event.object, type=_Status).code
            if code != HTTPStatus.GONE:
                raise NearfitError(f"the watch failed with {code}")
            return ""
        version = msgspec.json.decode(event.object, type=Versioned).metadata.resource_version
        if event.type != "BOOKMARK":
            self.run_update(partial(self._change, self.read(event.object), event.type == "DELETED"))
        return version
