"""The informers and the /metrics route in this process, where a test decides the order of events."""

import time

import pytest
from prometheus_client import CollectorRegistry

from nearfit.kube.client import ApiServer
from nearfit.ray.informers import RayInformers
from nearfit.ray.routes import MetricsRoute
from nearfit.runtime.http import Request
from tests.support.node import WHOLE, samples
from tests.support.ray import KINDS, pod_labels, stored
from tests.support.scheduler import stored_pod
from tests.support.waiting import eventually


@pytest.fixture
def informers(api_server):
    api_server.objects |= {f"{kind.lower()}s": {} for kind in KINDS}
    api_server.put("pods", "a", stored_pod("a", {WHOLE: 1}, labels=pod_labels("c"), nodeName="n"))
    api_server.put("rayclusters", "c", stored("RayCluster", "c"))
    # With a clock that stands still, no change is late enough to cause a count of its own.
    now = time.time()
    return RayInformers(ApiServer.required(api_server.env, CollectorRegistry()), lambda: now)


def assigned(route, received):
    return samples(b"".join(route(Request(received=received)).body).decode(), "ray_gpu_assigned", "name")


def test_once_ready_it_has_series_even_if_the_api_server_fails_before_the_first_scrape(
    api_server, informers, tasks
):
    informers.start(tasks)
    eventually(lambda: not informers.not_ready())
    api_server.fail(503)
    eventually(lambda: informers.by_kind["Pod"].error)

    route = MetricsRoute(informers, CollectorRegistry(), with_kuberay=True)

    assert assigned(route, time.monotonic()) == {"c": 1}


def test_a_scrape_that_arrived_during_a_rendering_shares_it_and_a_later_one_is_fresh(api_server, informers):
    for informer in informers.by_kind.values():
        informer.list_once()
    route, arrival = MetricsRoute(informers, CollectorRegistry(), with_kuberay=True), time.monotonic()
    assert assigned(route, arrival) == {"c": 1}

    api_server.put("rayclusters", "new", stored("RayCluster", "new"))
    informers.by_kind["RayCluster"].list_once()

    assert assigned(route, arrival) == {"c": 1}
    assert assigned(route, time.monotonic()) == {"c": 1, "new": 0}


def test_a_pod_that_moves_between_the_two_pod_informers_stays_tracked(api_server, informers):
    api_server.put("rayjobs", "job", stored("RayJob", "job"))
    for informer in informers.by_kind.values():
        informer.list_once()
    origin = {"ray.io/originated-from-crd": "RayJob", "ray.io/originated-from-cr-name": "job"}
    api_server.put("pods", "a", stored_pod("a", {WHOLE: 1}, labels=origin, nodeName="n"))

    # The fake API server finds nothing for a selector with a negation.
    informers.by_kind["Submitter"].label_selector = ""
    informers.by_kind["Submitter"].list_once()
    api_server.put("pods", "a", None)
    informers.by_kind["Pod"].list_once()

    route = MetricsRoute(informers, CollectorRegistry(), with_kuberay=True)
    assert assigned(route, time.monotonic()) == {"c": 0, "job": 1}
    informers.by_kind["Submitter"].list_once()
    assert assigned(route, time.monotonic()) == {"c": 0, "job": 0}
