"""Reaching the API server."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from prometheus_client import CollectorRegistry, Counter

from nearfit.kube.nesting import read_any_depth
from nearfit.model.errors import NearfitError, quote
from nearfit.model.units import MIB

NODES = "/api/v1/nodes"

_SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_PAGE = 500
_LARGEST_PAGE = 32 * MIB
_Item = TypeVar("_Item")

MERGE_PATCH = "application/merge-patch+json"
STRATEGIC_PATCH = "application/strategic-merge-patch+json"
JSON_PATCH = "application/json-patch+json"


class Rejected(NearfitError):
    """The same request would fail again."""


class Forbidden(Rejected):
    pass


class Unprocessable(Rejected):
    """The object is invalid, or a test in a JSON patch has failed."""


class ApiServer:
    def __init__(self, kubeconfig: Path | None, registry: CollectorRegistry | None = None) -> None:
        """With no kubeconfig, it uses the pod's service account."""
        self._requests = Counter(
            "nearfit_api_requests",
            "Requests to the API server, by HTTP status or error.",
            ["request", "code"],
            registry=registry,
        )
        self._kubeconfig = kubeconfig
        self._shared: Any = None
        self._connecting = threading.Lock()

    @classmethod
    def find(
        cls, environ: Mapping[str, str], registry: CollectorRegistry | None = None
    ) -> "ApiServer | None":
        if listed := environ.get("KUBECONFIG"):
            for path in map(Path, listed.split(os.pathsep)):
                if path.is_file():
                    return cls(path, registry)
            raise NearfitError(f"KUBECONFIG is {quote(listed)}, which is not a file. Correct or unset it.")
        return cls(None, registry) if (_SERVICE_ACCOUNT / "token").exists() else None

    @classmethod
    def required(cls, environ: Mapping[str, str], registry: CollectorRegistry | None = None) -> "ApiServer":
        """Like `find`, but it also looks in ~/.kube/config, and raises an error if there is no server."""
        own = Path(environ.get("HOME", "/"), ".kube/config")
        if server := cls.find(environ, registry) or (cls(own, registry) if os.path.isfile(own) else None):
            return server
        raise NearfitError("there is no API server to ask. Set KUBECONFIG.")

    def send(self, permission: str, path: str, body: object, patch_type: str = MERGE_PATCH) -> bool:
        """`permission` is an RBAC verb and resource. False if the object or its namespace has gone."""
        method = {"patch": "PATCH", "delete": "DELETE"}.get(permission.partition(" ")[0], "POST")
        headers = {"Content-Type": patch_type} if method == "PATCH" else {}
        try:
            with self.request(permission, method, path, json=body, headers=headers) as response:
                response.read()
        except NotFound:
            return False
        return True

    def list_all(
        self, path: str, selector: str, read: Callable[[msgspec.Raw], _Item], labels: str = ""
    ) -> tuple[list[_Item], str]:
        """Returns the items and the version to watch from. Only one page's JSON is held at a time."""
        items, limit, query = list[_Item](), _PAGE, {"fieldSelector": selector, "labelSelector": labels}

        def read_page(content: bytes | bytearray) -> tuple[list[_Item], _Version]:
            page = msgspec.json.decode(content, type=Versioned)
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
    def request(self, permission: str, method: str, path: str, **options: Any) -> Iterator[Any]:
        """Any failure, also in reading the answer, is a NearfitError."""
        code = "error"
        try:
            with self._client().stream(method, path, **options) as response:
                code = str(response.status_code)
                self._requests.labels(permission, code).inc()
                if response.status_code >= 300:
                    raise _failure(permission, response.status_code)
                yield response
        except Rejected:
            raise
        except Exception as error:
            if code == "error":
                self._requests.labels(permission, code).inc()
            if code in ("error", "401"):
                # The credentials or the authority may have been replaced on disk.
                self._shared = None
            raise NearfitError(" ".join(str(error).split())[:300] or type(error).__name__) from None

    def _client(self) -> Any:
        """lightkube is imported here because that is slow, and registration must not wait for it."""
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


class NotFound(Rejected):
    pass


def _failure(permission: str, status: int) -> NearfitError:
    if status == 403:
        return Forbidden(f"HTTP 403; allow nearfit to {permission}")
    if status == 429 and permission.endswith("eviction"):
        return NearfitError("HTTP 429; a disruption budget may forbid it for now")
    passing = status >= 500 or status in (401, 408, 429)
    kind = NearfitError if passing else {404: NotFound, 422: Unprocessable}.get(status, Rejected)
    return kind(f"HTTP {status} to {permission}")


class _Version(msgspec.Struct, rename="camel"):
    resource_version: str = ""
    more: str = msgspec.field(name="continue", default="")


class Versioned(msgspec.Struct):
    metadata: _Version = msgspec.field(default_factory=_Version)
    items: list[msgspec.Raw] | None = None
