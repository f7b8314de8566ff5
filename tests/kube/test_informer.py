from operator import itemgetter

import msgspec
import pytest

from nearfit.kube.client import ApiServer
from nearfit.kube.informer import Informer
from tests.support.waiting import eventually


def read(raw):
    metadata = msgspec.json.decode(raw)["metadata"]
    return metadata["uid"], metadata["name"]


@pytest.fixture
def changes():
    return []


@pytest.fixture
def informer(api_server, tasks, changes):
    api_server.add_pod("old", "a")
    server, on_change = ApiServer(api_server.kubeconfig), lambda *change: changes.append(change)
    informer = Informer(server, "/api/v1/pods", read, itemgetter(0), on_change=on_change)
    informer.start(tasks)
    eventually(lambda: informer.is_current and api_server.watches["pods"])
    return informer


def test_a_deletion_that_the_watch_missed_is_reported_before_the_pod_that_took_its_name(
    api_server, informer, changes
):
    api_server.fail(503)
    eventually(lambda: informer.error and not api_server.watches["pods"])
    api_server.add_pod("new", "a")
    api_server.fail(None)

    eventually(lambda: informer.is_current)
    assert changes == [(("old", "a"), False), (("old", "a"), True), (("new", "a"), False)]
    assert informer.items == {"new": ("new", "a")}


def test_it_stops_in_the_middle_of_a_silent_watch(informer, tasks):
    assert tasks.stop(30) == []
