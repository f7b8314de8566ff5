"""What the API server's answers to an eviction lead to. The real one is in tests/cluster."""

import time
from types import SimpleNamespace

import pytest

from nearfit.config.settings import load_settings
from nearfit.exporter.bookings import Who
from nearfit.exporter.frame import GpuFrame, Row
from nearfit.exporter.overruns import Overruns
from nearfit.kube.pods import Pod
from tests.support.values import machine


class Server:
    def __init__(self, status):
        self.status, self.posts = status, []

    def connect(self):
        return self

    def __enter__(self):
        return self

    def __exit__(self, *_):
        return False

    def post(self, path, json):
        self.posts.append(path.rpartition("/")[2])
        return SimpleNamespace(status_code=self.status if path.endswith("eviction") else 201)


def act(status, api_uid="uid", age=0):
    rows = [Row(Who("ns", "p", "uid", name), overrun=True) for name in "xy"]
    frame = SimpleNamespace(
        gpus=[GpuFrame(machine([(80, 0)]).gpus[0], rows, 0, 0, taken=time.monotonic() - age)]
    )
    pods = {"uid": Pod({}, (), False, "ns", "p", api_uid, {})}
    api = SimpleNamespace(server=Server(status), node_name="n", error="", get=pods.get)
    overruns = Overruns(load_settings({"evict-overruns": "true"}, {}), lambda: frame, api, fresh_for=60)
    overruns.act()
    overruns.act()
    return api.server.posts, overruns.evictions, overruns.can_evict("uid")


@pytest.mark.parametrize(
    ("status", "counted", "in_force"), [(201, 1, True), (404, 0, True), (409, 0, True), (403, 0, False)]
)
def test_a_pod_is_evicted_once_and_only_success_counts(status, counted, in_force):
    assert act(status) == (["events", "eviction"], counted, in_force)


def test_a_static_pod_is_only_told():
    assert act(201, api_uid="mirror") == (["events"], 0, False)


def test_an_old_frame_evicts_nobody():
    assert act(201, age=61) == ([], 0, True)
