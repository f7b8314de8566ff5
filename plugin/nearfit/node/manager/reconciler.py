"""The node's event loop: it serves the front ends, and has the manager reconcile once a second."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from prometheus_client import CollectorRegistry

from nearfit.node.manager.manager import ResourceManager
from nearfit.runtime.metrics import DurationHistogram

log = logging.getLogger(__name__)

_RECONCILE_SECONDS = 1.0
_STUCK_SECONDS = 120


class Reconciler:
    def __init__(
        self,
        manager: ResourceManager,
        registry: CollectorRegistry | None = None,
        first_reading: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """`first_reading` waits for NVML, if the GPUs have not been read yet."""
        self._manager = manager
        self._first_reading, self._is_starting = first_reading, first_reading is not None
        self._reconciled = time.monotonic()
        self._durations = DurationHistogram(
            "nearfit_reconcile_duration_seconds",
            "How long each check of the node's state against its hardware and pods took.",
            registry=registry,
        )

    def not_alive(self) -> list[str]:
        silent = time.monotonic() - self._reconciled
        return [f"the node's state has not been reconciled for {silent:.0f} s"] * (silent > _STUCK_SECONDS)

    def not_ready(self) -> list[str]:
        starting = ["the GPUs are being read for the first time"] if self._is_starting else []
        unserved = (reason for frontend in self._manager.frontends for reason in frontend.not_ready())
        return [*self.not_alive(), *starting, *unserved]

    async def run(self) -> None:
        """Runs until it is cancelled."""
        async with asyncio.TaskGroup() as group:
            for frontend in self._manager.frontends:
                group.create_task(frontend.run())
            while True:
                if first_reading := self._first_reading:
                    self._first_reading = None
                    await first_reading()
                else:
                    await asyncio.sleep(_RECONCILE_SECONDS)
                try:
                    await self._manager.call(self._reconcile)
                    self._reconciled = time.monotonic()
                except Exception:
                    log.exception("reconciling failed; the allocations and device lists are unchanged")
                # Readiness comes one round later, so that the kubelet has the full lists by then.
                self._is_starting = first_reading is not None

    def _reconcile(self) -> None:
        began = time.perf_counter()
        self._manager.reconcile()
        self._durations.observe(time.perf_counter() - began)
