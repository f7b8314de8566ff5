"""Reaching the API server, and following a collection on it."""

import logging
import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from nearfit.core.errors import NearfitError, quote

log = logging.getLogger(__name__)

_SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_WATCH_SECONDS = 50
_LONGEST_PAUSE = 5.0


@dataclass(frozen=True, slots=True)
class ApiServer:
    kubeconfig: Path | None
    """None for the pod's service account."""

    @classmethod
    def find(cls, environ: Mapping[str, str]) -> "ApiServer | None":
        if listed := environ.get("KUBECONFIG"):
            for path in map(Path, listed.split(os.pathsep)):
                if path.is_file():
                    return cls(path)
            raise NearfitError(f"KUBECONFIG is {quote(listed)}, which is not a file. Correct or unset it.")
        return cls(None) if (_SERVICE_ACCOUNT / "token").exists() else None

    def connect(self) -> Any:
        """An HTTP client with the credentials. The import is slow, and registering must not wait for it."""
        from lightkube import KubeConfig
        from lightkube.config.client_adapter import Client, ConnectionParams

        config = (
            KubeConfig.from_file(self.kubeconfig) if self.kubeconfig else KubeConfig.from_service_account()
        )
        context = config.get()
        if context is None:
            raise NearfitError(f"{self.kubeconfig} has no current context")
        return Client(context, ConnectionParams())


def describe(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__


class _Version(msgspec.Struct, rename="camel"):
    resource_version: str = ""


class _Versioned(msgspec.Struct):
    metadata: _Version = msgspec.field(default_factory=_Version)
    items: list[msgspec.Raw] | None = None


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


@dataclass
class Follower:
    """Lists, then watches. After any break it lists again, since a resumed watch can miss a deletion."""

    server: ApiServer
    path: str
    selector: str
    on_list: Callable[[list[msgspec.Raw]], None]
    on_change: Callable[[msgspec.Raw, bool], None]
    """Gets the object, and True if it was deleted."""
    error: str = ""

    def run(self, stopping: threading.Event) -> None:
        pause = 0.0
        while not stopping.wait(pause):
            try:
                with self.server.connect() as client:
                    version = self._list(client)
                    self.error, pause = "", 0.2
                    while version and not stopping.is_set():
                        version = self._watch(client, version)
            except Exception as error:
                self.error = describe(error)
                log.debug("following %s failed", self.path, exc_info=True)
                pause = min(2 * pause + 0.2, _LONGEST_PAUSE)

    def _list(self, client: Any) -> str:
        response = client.get(self.path, params={"fieldSelector": self.selector})
        self._check(response)
        listing = msgspec.json.decode(response.content, type=_Versioned)
        self.on_list(listing.items or [])
        return listing.metadata.resource_version

    def _watch(self, client: Any, version: str) -> str:
        """The version to resume from; empty if the server has forgotten it."""
        params = {
            "fieldSelector": self.selector,
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": version,
            "timeoutSeconds": _WATCH_SECONDS,
        }
        # Our own deadline ends a connection that died without a word.
        with client.stream("GET", self.path, params=params, timeout=(10, _WATCH_SECONDS + 10)) as response:
            self._check(response)
            pending = b""
            # Split as bytes: text has more line breaks than JSON escapes, and users write annotations.
            for chunk in response.iter_bytes():
                *lines, pending = (pending + chunk).split(b"\n")
                for event in (msgspec.json.decode(line, type=_Event) for line in lines if line):
                    if event.type == "ERROR":
                        return ""
                    if event.type != "BOOKMARK":
                        self.on_change(event.object, event.type == "DELETED")
                    version = msgspec.json.decode(event.object, type=_Versioned).metadata.resource_version
        return version

    def _check(self, response: Any) -> None:
        if response.status_code != 200:
            fix = "; allow list and watch there" if response.status_code == 403 else ""
            raise NearfitError(f"HTTP {response.status_code} for {self.path}{fix}")
