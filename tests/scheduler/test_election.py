"""Leader election between two processes that share one Lease."""

import asyncio

import msgspec
import pytest

from nearfit.kube.client import Rejected
from nearfit.kube.election import LeaderElector, Leases


class OneLease:
    """An API server that refuses a write based on an old version. It is also the clock."""

    def __init__(self):
        self.lease, self.version, self.now = None, 0, 1000.0

    def list_all(self, path, fields, read, labels):
        return [read(msgspec.json.encode(self.lease))] if self.lease else [], ""

    def send(self, permission, path, body):
        if body["metadata"].get("resourceVersion", "0") != str(self.version):
            raise Rejected("HTTP 409")
        self.version += 1
        self.lease = body | {"metadata": {"name": "leader", "resourceVersion": str(self.version)}}
        return True


@pytest.fixture
def server():
    return OneLease()


@pytest.fixture
def electors(server):
    return [
        LeaderElector(Leases(server, "default", ("key", "value"), 10, lambda: server.now, identity), "leader")
        for identity in "ab"
    ]


def leaders(*electors):
    """Gives each elector one attempt, in this order."""
    for elector in electors:
        asyncio.run(elector.leases.refresh())
        asyncio.run(elector.try_acquire_or_renew())
    return [elector.leases.identity for elector in electors if elector.is_leader]


def test_the_standby_leads_only_when_the_lease_has_not_been_renewed_for_its_duration(server, electors):
    a, b = electors
    for _ in range(3):
        server.now += 9
        assert leaders(a, b) == ["a"]
    server.now += 9
    assert leaders(b) == []
    server.now += 1
    assert leaders(b, a) == ["b"]


def test_a_take_over_wins_a_current_lease_once(electors):
    a, b = electors
    assert leaders(a, b) == ["a"]
    b.take_over()
    assert leaders(b, a) == ["b"]
    a.take_over()
    assert leaders(a, b) == ["a"]


def test_of_two_that_found_the_lease_free_only_the_first_to_write_leads(electors):
    a, b = electors
    asyncio.run(b.leases.refresh())
    assert leaders(a) == ["a"]
    with pytest.raises(Rejected):
        asyncio.run(b.try_acquire_or_renew())
    assert not b.is_leader
