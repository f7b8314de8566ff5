"""Leases, and leader election through one of them."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec

from nearfit.kube.client import ApiServer
from nearfit.model.errors import NearfitError

# This is beyond any likely difference between two machines' clocks.
_CLOCK_SKEW_SECONDS = 60


class _Metadata(msgspec.Struct, rename="camel"):
    name: str
    resource_version: str


class _Spec(msgspec.Struct, rename="camel"):
    holder_identity: str = ""
    renew_time: datetime | None = None


class _Lease(msgspec.Struct):
    metadata: _Metadata
    spec: _Spec = msgspec.field(default_factory=_Spec)


class _Observed(NamedTuple):
    lease: _Lease
    since: float


@dataclass
class Leases:
    """The Leases that have one label. A Lease's age counts from when this process saw it change."""

    server: ApiServer
    namespace: str
    label: tuple[str, str]
    duration: int
    clock: Callable[[], float]
    identity: str = ""
    """The name under which this process holds Leases."""
    _observed: dict[str, _Observed] = field(default_factory=dict)

    @property
    def holders(self) -> dict[str, str]:
        """By each Lease's name, the identity of its holder."""
        return {name: seen.lease.spec.holder_identity for name, seen in self._observed.items()}

    @property
    def _path(self) -> str:
        return f"/apis/coordination.k8s.io/v1/namespaces/{self.namespace}/leases"

    async def refresh(self) -> list[str]:
        """Lists the Leases. Returns the names of those that were known and have been renewed since."""
        read, selector = msgspec.json.Decoder(_Lease).decode, "=".join(self.label)
        leases, _ = await asyncio.to_thread(self.server.list_all, self._path, "", read, selector)
        before, self._observed, now, renewed = self._observed, {}, self.clock(), []
        for lease in leases:
            name, seen = lease.metadata.name, before.get(lease.metadata.name)
            self._observed[name] = seen if seen and seen.lease == lease else _Observed(lease, now)
            if seen and seen.lease != lease:
                renewed.append(name)
        return renewed

    def is_older_than(self, name: str, seconds: float) -> bool:
        """The holder's timestamp counts only if it is too old for the clocks' difference to explain."""
        (lease, since), now = self._observed[name], self.clock()
        renewed = lease.spec.renew_time
        return (
            now - since >= seconds
            or not renewed
            or now - renewed.timestamp() >= seconds + _CLOCK_SKEW_SECONDS
        )

    async def renew(self, name: str) -> None:
        """Creates or takes the Lease. Raises Rejected if another process wrote it since the last refresh."""
        now = datetime.fromtimestamp(self.clock(), UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {"holderIdentity": self.identity, "leaseDurationSeconds": self.duration, "renewTime": now}
        if seen := self._observed.get(name):
            permission, path = "patch leases", f"{self._path}/{name}"
            metadata: dict[str, object] = {"resourceVersion": seen.lease.metadata.resource_version}
        else:
            permission, path = "create leases", self._path
            metadata = {"name": name, "labels": dict([self.label])}
        body = {"metadata": metadata, "spec": spec}
        if not await asyncio.to_thread(self.server.send, permission, path, body):
            raise NearfitError("the namespace or the Lease does not exist. Check --lease-namespace")

    async def delete(self, name: str) -> None:
        await asyncio.to_thread(self.server.send, "delete leases", f"{self._path}/{name}", {})


@dataclass
class LeaderElector:
    leases: Leases
    name: str
    is_leader: bool = False
    _is_forced: bool = False

    def take_over(self) -> None:
        """Leads at once, and takes the Lease at the next attempt even if another process holds it."""
        self.is_leader = self._is_forced = True

    async def try_acquire_or_renew(self) -> bool:
        """Call this after each refresh of the Leases. Returns True if it wrote the Lease."""
        leases, was_forced = self.leases, self._is_forced
        holder = leases.holders.get(self.name)
        is_free = holder in (None, leases.identity) or leases.is_older_than(self.name, leases.duration)
        if not (is_free or was_forced):
            self.is_leader = False
            return False
        await leases.renew(self.name)
        self.is_leader = True
        # A take-over that came during the write still applies to the next attempt.
        if was_forced:
            self._is_forced = False
        return True
