"""What the API server's answers to an eviction lead to. The real one is in tests/cluster."""

import time
from types import SimpleNamespace

import pytest

from nearfit.config.node import load_settings
from nearfit.exporter.bookings import ContainerRef
from nearfit.exporter.snapshot import GpuSnapshot, Row
from nearfit.kube.client import ApiServer
from nearfit.kube.pods import Pod
from nearfit.node.enforcers.watchdog import Overruns
from nearfit.runtime.metrics import Metrics
from tests.support.values import machine


@pytest.fixture
def act(api_server):
    def act(status, api_uid="uid", age=0):
        rows = [Row(ContainerRef("ns", "p", "uid", name), overrun=True) for name in "xy"]
        frame = SimpleNamespace(
            gpus=[GpuSnapshot(machine([(80, 0)]).gpus[0], rows, 0, 0, taken=time.monotonic() - age)]
        )
        pods = {"uid": Pod({}, (), False, "ns", "p", api_uid, {})}
        api_server.statuses = {"eviction": status}
        server = ApiServer(api_server.kubeconfig, Metrics())
        api = SimpleNamespace(server=server, node_name="n", error="", get=pods.get)
        overruns = Overruns(load_settings({"evict-overruns": "true"}, {}), lambda: frame, api, fresh_for=60)
        overruns.act()
        overruns.act()
        posts = [word.removeprefix("refused ") for word, _ in api_server.writes]
        return posts, overruns.evictions, overruns.can_evict("uid")

    return act


@pytest.mark.parametrize(
    ("status", "counted", "in_force"), [(201, 1, True), (404, 0, True), (409, 0, True), (403, 0, False)]
)
def test_a_pod_is_evicted_once_and_only_success_counts(act, status, counted, in_force):
    assert act(status) == (["events", "eviction"], counted, in_force)


def test_a_static_pod_is_only_told(act):
    assert act(201, api_uid="mirror") == (["events"], 0, False)


def test_an_old_frame_evicts_nobody(act):
    assert act(201, age=61) == ([], 0, True)
