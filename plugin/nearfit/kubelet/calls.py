"""What every gRPC call of ours has in common."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import cache
from typing import Any, TypeVar

from grpc import StatusCode
from grpc.aio import ServicerContext
from prometheus_client import CollectorRegistry, Counter, Gauge

from nearfit.model.errors import NearfitError
from nearfit.runtime.metrics import DurationHistogram

Context = ServicerContext[Any, Any]
_Request = TypeVar("_Request")
_Reply = TypeVar("_Reply")


class BadRequest(NearfitError):
    pass


class KubeletMetrics:
    """One for the process, shared by all of its resources."""

    def __init__(self, registry: CollectorRegistry | None = None) -> None:
        self._calls = Counter(
            "nearfit_kubelet_calls",
            "The kubelet's calls, by gRPC status.",
            ["resource", "method", "code"],
            registry=registry,
        )
        self._call_times = DurationHistogram(
            "nearfit_kubelet_call_duration_seconds",
            "How long each of the kubelet's calls took to answer.",
            ["resource", "method"],
            registry=registry,
        )
        self.registrations = Counter(
            "nearfit_kubelet_registrations",
            "Times that the resource was registered.",
            ["resource"],
            registry=registry,
        )
        self.watchers = Gauge(
            "nearfit_kubelet_watchers",
            "The resource's open ListAndWatch streams, or its QRM callers. 0 if no kubelet watches it.",
            ["resource"],
            registry=registry,
        )
        # Looking a series up by its labels takes longer than updating it.
        self.of_call = cache(self._of_call)

    def _of_call(self, resource: str, method: str, code: StatusCode) -> tuple[Counter, DurationHistogram]:
        return self._calls.labels(resource, method, code.name), self._call_times.labels(resource, method)


class Metered:
    """A servicer whose methods are decorated with `call`."""

    resource: str
    metrics: KubeletMetrics
    codes: Mapping[type[Exception], StatusCode]
    """Any other failure is FAILED_PRECONDITION."""


def call(
    method: Callable[[Any, _Request], Awaitable[_Reply]],
) -> Callable[[Any, _Request, Context], Awaitable[_Reply]]:
    """Counts and times a call, and gives each failure its status."""

    async def answer(self: Metered, request: _Request, context: Context) -> _Reply:
        began, code = time.perf_counter(), StatusCode.UNKNOWN
        try:
            reply = await method(self, request)
            code = StatusCode.OK
        except asyncio.CancelledError:
            code = StatusCode.CANCELLED
            raise
        except (NearfitError, OSError) as error:
            code = self.codes.get(type(error), StatusCode.FAILED_PRECONDITION)
            await context.abort(code, f"nearfit: {error}")
        finally:
            count, durations = self.metrics.of_call(self.resource, method.__name__, code)
            count.inc()
            durations.observe(time.perf_counter() - began)
        return reply

    return answer
