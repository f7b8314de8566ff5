"""Who leads, and which planners are alive. A Lease's age counts from when we saw it change."""

import asyncio
import hashlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec

from nearfit.kube.client import ApiServer, Forbidden, Rejected
from nearfit.model.errors import NearfitError
from nearfit.scheduler.queue.planners import LEASE_SECONDS, Planners

log = logging.getLogger(__name__)

_RENEW_SECONDS = 2
_LABEL = "nearfit.io/scheduler"
# Beyond any likely difference between clocks.
_SURELY_DEAD_SECONDS = 60


class _Metadata(msgspec.Struct, rename="camel"):
    name: str
    resource_version: str


class _Spec(msgspec.Struct, rename="camel"):
    holder_identity: str = ""
    renew_time: datetime | None = None


class _Lease(msgspec.Struct):
    metadata: _Metadata
    spec: _Spec = msgspec.field(default_factory=_Spec)


class _Seen(NamedTuple):
    lease: _Lease
    since: float


@dataclass
class Leases:
    server: ApiServer
    namespace: str
    scheduler: str
    identity: str
    planners: Planners
    clock: Callable[[], float]
    leads: bool = False
    trouble: str = ""
    _is_called: bool = False
    _seen: dict[str, _Seen] = field(default_factory=dict)

    def take_the_lead(self) -> None:
        """kube-scheduler calls this process, so the one ledger is here, whoever holds the Lease."""
        self.leads = self._is_called = True

    async def run(self, *, as_planner: bool) -> None:
        while True:
            before = self.trouble
            try:
                await self._look()
                await (self._plan() if as_planner else self._lead())
                self.trouble = ""
            except NearfitError as error:
                # A conflict only means that another was quicker.
                is_conflict = isinstance(error, Rejected) and not isinstance(error, Forbidden)
                self.trouble = "" if is_conflict else f"cannot keep its Lease in {self.namespace}: {error}"
            if self.trouble and self.trouble != before:
                log.warning("nearfit %s", self.trouble)
            await asyncio.sleep(_RENEW_SECONDS)

    @property
    def known_planners(self) -> list[str]:
        return [seen.lease.spec.holder_identity for name, seen in self._seen.items() if name != self._leader]

    @property
    def _path(self) -> str:
        return f"/apis/coordination.k8s.io/v1/namespaces/{self.namespace}/leases"

    @property
    def _leader(self) -> str:
        return f"{self.scheduler}-dispatcher"

    async def _look(self) -> None:
        read, labels = msgspec.json.Decoder(_Lease).decode, f"{_LABEL}={self.scheduler}"
        leases, _ = await asyncio.to_thread(self.server.list_all, self._path, "", read, labels)
        before, self._seen, now = self._seen, {}, self.clock()
        for lease in leases:
            name, seen = lease.metadata.name, before.get(lease.metadata.name)
            self._seen[name] = seen if seen and seen.lease == lease else _Seen(lease, now)
            if seen and seen.lease != lease and name != self._leader:
                self.planners.renew(lease.spec.holder_identity, now)

    def _has_expired(self, seen: _Seen, after: float) -> bool:
        now, renewed = self.clock(), seen.lease.spec.renew_time
        return (
            now - seen.since >= after
            or not renewed
            or now - renewed.timestamp() >= after + _SURELY_DEAD_SECONDS
        )

    async def _plan(self) -> None:
        await self._write(
            f"{self.scheduler}-planner-{hashlib.sha256(self.identity.encode()).hexdigest()[:10]}"
        )

    async def _lead(self) -> None:
        seen, is_called = self._seen.get(self._leader), self._is_called
        is_free = (
            not seen
            or seen.lease.spec.holder_identity == self.identity
            or self._has_expired(seen, LEASE_SECONDS)
        )
        if not (is_free or is_called):
            self.leads = False
            return
        await self._write(self._leader)
        self.leads, self._is_called = True, self._is_called and not is_called
        for name, seen in self._seen.items():
            if name != self._leader and self._has_expired(seen, 3 * LEASE_SECONDS):
                await asyncio.to_thread(self.server.send, "delete leases", f"{self._path}/{name}", {})

    async def _write(self, name: str) -> None:
        now = datetime.fromtimestamp(self.clock(), UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {"holderIdentity": self.identity, "leaseDurationSeconds": LEASE_SECONDS, "renewTime": now}
        if seen := self._seen.get(name):
            right, path = "patch leases", f"{self._path}/{name}"
            metadata: dict[str, object] = {"resourceVersion": seen.lease.metadata.resource_version}
        else:
            right, path, metadata = (
                "create leases",
                self._path,
                {"name": name, "labels": {_LABEL: self.scheduler}},
            )
        if not await asyncio.to_thread(self.server.send, right, path, {"metadata": metadata, "spec": spec}):
            raise NearfitError("the namespace or the Lease has gone. Check --lease-namespace")
