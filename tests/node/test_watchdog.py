"""What the API server's answers to an eviction lead to. The real one is in tests/cluster."""

import time
from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry

from nearfit.config.node import load_settings
from nearfit.exporter.allocations import ContainerRef
from nearfit.exporter.snapshot import ContainerUsage, GpuSnapshot
from nearfit.kube.events import Event, EventRecorder
from nearfit.kube.node_events import NodeEvents
from nearfit.kube.pods import NodePods
from nearfit.model.allocation import SLICES, ContainerGpu
from nearfit.model.limits import Limit, ShareSample
from nearfit.node.enforcers.watchdog import Watchdog
from tests.support.values import machine
from tests.support.waiting import eventually

UID = "0123456789abcdef0123456789abcdef"


@pytest.fixture
def overrun(api_server, tasks, tmp_path):
    """Returns the events and the evictions that were asked for, those that count, and the limit in force."""

    def overrun(status, static=False, age=0):
        mirror = {"uid": "a-mirror", "annotations": {"kubernetes.io/config.mirror": UID}} if static else {}
        metadata = {"uid": UID, "namespace": "default", "name": "p"} | mirror
        api_server.put("pods", "p", {"metadata": metadata, "spec": {}})
        (tmp_path / f"pods/default_p_{UID}").mkdir(parents=True)
        api_server.statuses = {"eviction": status}
        api, registry = NodePods.find(api_server.env, log_root=tmp_path), CollectorRegistry()
        events = NodeEvents(api, recorder := EventRecorder(api.server))
        api.start(tasks)
        recorder.start(tasks)
        eventually(lambda: api.is_current)
        settings = load_settings({"evict-overruns": "true", "overrun-grace": "0s"}, {})
        watchdog = Watchdog(settings, 60, api, events, registry)
        containers = [
            ContainerUsage(
                ContainerRef("default", "p", UID, name), memory_limit=1, memory_used=2, overrun=False
            )
            for name in "xy"
        ]
        for _ in range(3):
            gpu = GpuSnapshot(machine([(80, 0)]).gpus[0], containers, 0, 0, taken=time.monotonic() - age)
            watchdog.observe(SimpleNamespace(gpus=[gpu]))
            watchdog.evictor.step(time.monotonic())
        # Events are posted in order, so none of the watchdog's is still to come after this one.
        events.on_pod(UID, Event("Last", ""))
        eventually(lambda: ("Last", "") in api_server.events("p"))
        sample = ShareSample(ContainerGpu(SLICES, UID, "x", "GPU-0", 1, 0, False), {}, False, True)
        return (
            [reason for reason, _ in api_server.events("p")[:-1]],
            sum(word.endswith("eviction") for word, _ in api_server.writes),
            registry.get_sample_value("nearfit_overrun_evictions_total"),
            watchdog.in_force(sample).memory,
        )

    return overrun


@pytest.mark.parametrize(
    ("status", "counted", "limit"),
    [(201, 1, Limit.EVICTION), (404, 0, Limit.EVICTION), (409, 0, Limit.EVICTION), (403, 0, Limit.WATCHDOG)],
)
def test_a_pod_is_evicted_once_and_only_success_counts(overrun, status, counted, limit):
    assert overrun(status) == (["GpuMemoryOverrun"], 1, counted, limit)


def test_a_static_pod_only_gets_an_event(overrun):
    assert overrun(201, static=True) == (["GpuMemoryOverrun"], 0, 0, Limit.WATCHDOG)


def test_an_old_snapshot_evicts_nobody(overrun):
    assert overrun(201, age=61) == ([], 0, 0, Limit.EVICTION)
