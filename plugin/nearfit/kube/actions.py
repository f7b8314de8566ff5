"""What we do to a pod on the API server: tell of it, and evict it."""

import contextlib
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from nearfit.core.errors import NearfitError
from nearfit.kube.client import ApiServer, describe
from nearfit.kube.pods import Pod

_HINTS = {403: "; grant nearfit that right", 429: "; a disruption budget may forbid it for now"}


class Forbidden(NearfitError):
    pass


@contextlib.contextmanager
def _client(server: ApiServer) -> Iterator[Any]:
    try:
        with server.connect() as client:
            yield client
    except Exception as error:
        raise NearfitError(describe(error)) from None


def _post(server: ApiServer, path: str, body: dict[str, Any]) -> bool:
    """False if the pod or its namespace has already gone."""
    with _client(server) as client:
        status: int = client.post(path, json=body).status_code
    if status >= 300 and status != 404:
        raise (Forbidden if status == 403 else NearfitError)(f"HTTP {status}{_HINTS.get(status, '')}")
    return status != 404


def warn(server: ApiServer, pod: Pod, node: str, reason: str, message: str) -> None:
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    about = {
        "apiVersion": "v1",
        "kind": "Pod",
        "namespace": pod.namespace,
        "name": pod.name,
        "uid": pod.api_uid,
    }
    event = {
        "metadata": {"generateName": "nearfit-"},
        "involvedObject": about,
        "type": "Warning",
        "reason": reason,
        "message": message,
        "source": {"component": "nearfit", "host": node},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
    _post(server, f"/api/v1/namespaces/{pod.namespace}/events", event)


def evict(server: ApiServer, pod: Pod) -> bool:
    """It honours disruption budgets, and never reaches a newer pod of the same name."""
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"namespace": pod.namespace, "name": pod.name},
        "deleteOptions": {"preconditions": {"uid": pod.api_uid}},
    }
    return _post(server, f"/api/v1/namespaces/{pod.namespace}/pods/{pod.name}/eviction", eviction)
