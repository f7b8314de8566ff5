"""Keeps this process's Lease, as the leader or as a planner, and discovers planners through theirs."""

import asyncio
import hashlib
import logging
from collections.abc import Callable

from nearfit.kube.client import ApiServer, Forbidden, Rejected
from nearfit.kube.election import LeaderElector, Leases
from nearfit.model.errors import NearfitError
from nearfit.scheduler.queue.planners import LEASE_SECONDS, Planners

log = logging.getLogger(__name__)

_RENEW_SECONDS = 2
_LABEL = "nearfit.io/scheduler"


class Membership:
    def __init__(self, server: ApiServer, namespace: str, scheduler: str, clock: Callable[[], float]) -> None:
        self.leases = Leases(server, namespace, (_LABEL, scheduler), LEASE_SECONDS, clock)
        self.elector = LeaderElector(self.leases, f"{scheduler}-dispatcher")
        self.planners = Planners()
        self._scheduler = scheduler

    @property
    def known_planners(self) -> dict[str, str]:
        """By its Lease's name, the identity of each planner, whether or not the Lease is current."""
        return {name: holder for name, holder in self.leases.holders.items() if name != self.elector.name}

    async def run(self, *, as_planner: bool) -> None:
        failure = ""
        while True:
            before, failure = failure, ""
            try:
                await self._discover_planners()
                await (self._renew_as_planner() if as_planner else self._try_to_lead())
            except NearfitError as error:
                # A conflict only means that another process wrote first.
                if isinstance(error, Forbidden) or not isinstance(error, Rejected):
                    failure = f"cannot renew its Lease in {self.leases.namespace}: {error}"
            if failure and failure != before:
                log.warning("nearfit %s", failure)
            await asyncio.sleep(_RENEW_SECONDS)

    async def _discover_planners(self) -> None:
        renewed = await self.leases.refresh()
        for name, planner in self.known_planners.items():
            if name in renewed:
                self.planners.renew(planner, self.leases.clock())

    async def _renew_as_planner(self) -> None:
        digest = hashlib.sha256(self.leases.identity.encode()).hexdigest()
        await self.leases.renew(f"{self._scheduler}-planner-{digest[:10]}")

    async def _try_to_lead(self) -> None:
        if await self.elector.try_acquire_or_renew():
            for name in self.known_planners:
                if self.leases.is_older_than(name, 3 * LEASE_SECONDS):
                    await self.leases.delete(name)
