"""Reaching the API server, and following a collection on it."""

import contextlib
import os
import random
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from nearfit.kube.nesting import read_any_depth
from nearfit.model.errors import NearfitError, quote
from nearfit.model.units import MIB
from nearfit.runtime.metrics import Metrics

NODES = "/api/v1/nodes"

_SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_WATCH_SECONDS = 50
_SHORTEST_PAUSE = 0.2
_LONGEST_PAUSE = 5.0
_PAGE = 500
_LARGEST_PAGE = 32 * MIB
_Item = TypeVar("_Item")
_MERGE = {"Content-Type": "application/merge-patch+json"}


class Rejected(NearfitError):
    """The same request would fail again."""


class Forbidden(Rejected):
    pass


class ApiServer:
    def __init__(self, kubeconfig: Path | None, meters: Metrics) -> None:
        """With no kubeconfig, it uses the pod's service account."""
        self.meters = meters
        self._kubeconfig = kubeconfig
        self._shared: Any = None
        self._connecting = threading.Lock()

    @classmethod
    def find(cls, environ: Mapping[str, str], meters: Metrics) -> "ApiServer | None":
        if listed := environ.get("KUBECONFIG"):
            for path in map(Path, listed.split(os.pathsep)):
                if path.is_file():
                    return cls(path, meters)
            raise NearfitError(f"KUBECONFIG is {quote(listed)}, which is not a file. Correct or unset it.")
        return cls(None, meters) if (_SERVICE_ACCOUNT / "token").exists() else None

    @classmethod
    def required(cls, environ: Mapping[str, str]) -> "ApiServer":
        """For commands, which also look where kubectl does."""
        own = Path(environ.get("HOME", "/"), ".kube/config")
        if server := cls.find(environ, Metrics()) or (cls(own, Metrics()) if os.path.isfile(own) else None):
            return server
        raise NearfitError("there is no API server to ask. Set KUBECONFIG.")

    def send(self, right: str, path: str, body: Mapping[str, Any]) -> bool:
        """`right` is RBAC's verb and resource. False if the object or its namespace has gone."""
        method = {"patch": "PATCH", "delete": "DELETE"}.get(right.partition(" ")[0], "POST")
        headers = _MERGE if method == "PATCH" else {}
        try:
            with self.request(right, method, path, json=body, headers=headers) as response:
                response.read()
        except _Missing:
            return False
        return True

    def list_all(
        self, path: str, selector: str, read: Callable[[msgspec.Raw], _Item], labels: str = ""
    ) -> tuple[list[_Item], str]:
        """With the version to watch from. Only one page's JSON is held at a time."""
        items, limit, query = list[_Item](), _PAGE, {"fieldSelector": selector, "labelSelector": labels}

        def read_page(content: bytes | bytearray) -> tuple[list[_Item], _Version]:
            page = msgspec.json.decode(content, type=_Versioned)
            return list(map(read, page.items or ())), page.metadata

        while True:
            params = query | {"limit": str(limit)}
            with self.request(f"list {path.rpartition('/')[2]}", "GET", path, params=params) as response:
                content = bytearray()
                for chunk in response.iter_bytes():
                    content += chunk
                    if len(content) > _LARGEST_PAGE:
                        break
                # An object's author can make it 1.5 MiB, and a full page of those would exhaust our memory.
                if len(content) > _LARGEST_PAGE:
                    if limit == 1:
                        raise NearfitError(f"an object of {path} is over {_LARGEST_PAGE // MIB} MiB")
                    limit = max(1, limit // 5)
                    continue
                found, metadata = read_any_depth(read_page, content)
            items += found
            if not metadata.more:
                return items, metadata.resource_version
            query["continue"] = metadata.more

    @contextlib.contextmanager
    def request(self, right: str, method: str, path: str, **options: Any) -> Iterator[Any]:
        """Any failure, also in reading the answer, is a NearfitError."""
        code = "error"
        try:
            with self._client().stream(method, path, **options) as response:
                code = str(response.status_code)
                self.meters.api_requests[right, code] += 1
                if response.status_code >= 300:
                    raise _failure(right, response.status_code)
                yield response
        except Rejected:
            raise
        except Exception as error:
            if code == "error":
                self.meters.api_requests[right, code] += 1
            if code in ("error", "401"):
                # The credentials or the authority may have been replaced on disk.
                self._shared = None
            raise NearfitError(" ".join(str(error).split())[:300] or type(error).__name__) from None

    def _client(self) -> Any:
        """The import is slow, and registering must not wait for it."""
        with self._connecting:
            from lightkube import KubeConfig
            from lightkube.config.client_adapter import Client, ConnectionParams

            if (client := self._shared) is None:
                path = self._kubeconfig
                context = (KubeConfig.from_file(path) if path else KubeConfig.from_service_account()).get()
                if context is None:
                    raise NearfitError(f"{path} has no current context")
                client = self._shared = Client(context, ConnectionParams())
            return client


class _Missing(Rejected):
    pass


def _failure(right: str, status: int) -> NearfitError:
    if status == 403:
        return Forbidden(f"HTTP 403; allow nearfit to {right}")
    if status == 429 and right.endswith("eviction"):
        return NearfitError("HTTP 429; a disruption budget may forbid it for now")
    passing = status >= 500 or status in (401, 408, 429)
    return (NearfitError if passing else _Missing if status == 404 else Rejected)(f"HTTP {status} to {right}")


class _Version(msgspec.Struct, rename="camel"):
    resource_version: str = ""
    more: str = msgspec.field(name="continue", default="")


class _Versioned(msgspec.Struct):
    metadata: _Version = msgspec.field(default_factory=_Version)
    items: list[msgspec.Raw] | None = None


class _Status(msgspec.Struct):
    code: int = 0


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


@dataclass
class Reflector(Generic[_Item]):
    """Lists, then watches. After any break it lists again, since a resumed watch can miss a deletion."""

    server: ApiServer
    path: str
    selector: str
    read: Callable[[msgspec.Raw], _Item]
    on_list: Callable[[list[_Item]], object]
    on_change: Callable[[_Item, bool], object]
    """Gets the object, and True if it was deleted."""
    labels: str = ""
    optional: bool = False
    """A kind that the server does not have then counts as empty, until it appears."""
    error: str = ""
    listed: bool = False
    absent: bool = False
    is_forbidden: bool = False
    _heard: float = 0

    @property
    def is_current(self) -> bool:
        return self.listed and not self.error

    @property
    def age(self) -> float:
        """Since the server's last word, if it has failed since."""
        return time.monotonic() - self._heard if self.error else 0

    def start(self) -> None:
        threading.Thread(target=self._run, name=self.path, daemon=True).start()

    def _run(self) -> None:
        pause, version = 0.0, ""
        while True:
            began = time.monotonic()
            try:
                if not version:
                    version = self.list_once()
                    self.error, self.listed = "", True
                version = version and self._watch(version)
                self._heard = time.monotonic()
            except (NearfitError, msgspec.DecodeError) as error:
                self.error, self.is_forbidden, version = str(error), isinstance(error, Forbidden), ""
            has_lasted = time.monotonic() - began > _LONGEST_PAUSE
            pause = _SHORTEST_PAUSE if has_lasted else min(2 * pause + _SHORTEST_PAUSE, _LONGEST_PAUSE)
            # Spread out, or every node would list at once when the API server returns.
            time.sleep(pause * random.uniform(0.5, 1))

    def list_once(self) -> str:
        try:
            items, version = self.server.list_all(self.path, self.selector, self.read, self.labels)
        except _Missing:
            if not self.optional:
                raise
            items, version = [], ""
        self.absent, self._heard = not version, time.monotonic()
        self.on_list(items)
        return version

    def _watch(self, version: str) -> str:
        """The version to resume from; empty if the server has forgotten it."""
        params = {
            "fieldSelector": self.selector,
            "labelSelector": self.labels,
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": version,
            "timeoutSeconds": _WATCH_SECONDS,
        }
        # Our own deadline ends a connection that died without a word.
        options = {"params": params, "timeout": (10, _WATCH_SECONDS + 10)}
        with self.server.request(
            f"watch {self.path.rpartition('/')[2]}", "GET", self.path, **options
        ) as response:
            pending = b""
            # Split as bytes: text has more line breaks than JSON escapes, and users write annotations.
            for chunk in response.iter_bytes():
                self._heard = time.monotonic()
                *lines, pending = (pending + chunk).split(b"\n")
                for line in filter(None, lines):
                    if not (version := read_any_depth(self._apply, line)):
                        return ""
        return version

    def _apply(self, line: bytes | bytearray) -> str:
        """One event of a watch. Returns its version, or nothing if the server has forgotten ours."""
        event = msgspec.json.decode(line, type=_Event)
        if event.type == "ERROR":
            code = msgspec.json.decode(event.object, type=_Status).code
            if code != HTTPStatus.GONE:
                raise NearfitError(f"the watch failed with {code}")
            return ""
        version = msgspec.json.decode(event.object, type=_Versioned).metadata.resource_version
        if event.type != "BOOKMARK":
            self.on_change(self.read(event.object), event.type == "DELETED")
        return version
