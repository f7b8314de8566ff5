"""What every gRPC call of ours has in common."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

from grpc import StatusCode
from grpc.aio import ServicerContext

from nearfit.model.errors import NearfitError
from nearfit.runtime.metrics import Metrics

Context = ServicerContext[Any, Any]
_Request = TypeVar("_Request")
_Reply = TypeVar("_Reply")


class BadRequest(NearfitError):
    pass


class Metered:
    resource: str
    meters: Metrics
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
            self.meters.calls[self.resource, method.__name__, code.name] += 1
            self.meters.call_times.add((self.resource, method.__name__), time.perf_counter() - began)
        return reply

    return answer
