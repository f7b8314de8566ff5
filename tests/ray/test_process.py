"""The real process, on an API server that can be made to fail."""

import time

import pytest

from tests.support.node import WHOLE
from tests.support.ray import KINDS, pod_labels, stamp, stored
from tests.support.scheduler import stored_pod
from tests.support.scrapes import series_in_both_formats
from tests.support.waiting import eventually

SECONDS = "ray_gpu_assigned_seconds_total"


@pytest.fixture
def api(api_server):
    api_server.objects |= {f"{kind.lower()}s": {} for kind in KINDS}
    for name in ("stays", "goes"):
        found = stored_pod(name, {WHOLE: 1}, labels=pod_labels(name), nodeName="n")
        found["metadata"]["creationTimestamp"] = stamp(time.time())
        api_server.put("pods", name, found)
        api_server.put("rayclusters", name, stored("RayCluster", name))
    return api_server


def test_while_the_api_server_is_away_it_serves_the_last_state_and_then_misses_no_deletion(
    api, start_ray_exporter
):
    exporter = start_ray_exporter(api.env).ready()
    api.fail(503)
    eventually(lambda: min(exporter.series("ray_state_age_seconds", "kind").values()) > 0)
    frozen = exporter.series(SECONDS, "name")
    eventually(lambda: exporter.series("ray_state_age_seconds", "kind")["Pod"] > 2)
    assert exporter.series(SECONDS, "name") == frozen and len(frozen) == 2
    assert exporter.is_ready() and "serves the last state" in exporter.log.read_text()

    del api.objects["pods"]["goes"], api.objects["rayclusters"]["goes"]
    api.fail(None)

    eventually(lambda: not any(exporter.series("ray_state_age_seconds", "kind").values()))
    [(name, seconds)] = exporter.series(SECONDS, "name").items()
    assert name == "stays" and seconds > frozen["stays"] + 1
    assert exporter.series("kuberay_cluster_info", "name") == {"stays": 1}


def test_openmetrics_has_the_same_series_as_the_text_format(api, start_ray_exporter):
    api.put("rayjobs", "job", stored("RayJob", "job", {"jobDeploymentStatus": "Failed"}))
    api.put("rayservices", "serve", stored("RayService", "serve"))
    exporter = start_ray_exporter(api.env).ready()

    def names_in_both_formats():
        text, openmetrics = series_in_both_formats(exporter)
        assert text == openmetrics
        return {name for name, _ in text}

    assert eventually(names_in_both_formats) >= {"kuberay_job_info", f"nearfit_{SECONDS}"}


def test_a_kind_that_is_forbidden_or_unreadable_spares_the_others(api, start_ray_exporter):
    api.statuses["rayservices"] = 403
    api.put("rayjobs", "odd", stored("RayJob", "odd", "text"))
    exporter = start_ray_exporter(api.env, kuberay_metrics="false")
    eventually(lambda: exporter.series("ray_gpu_assigned", "name") == {"stays": 1, "goes": 1, "odd": 0})
    assert "allow nearfit to list rayservices" in exporter.probe("/readyz")
    assert exporter.series("ray_unreadable_objects") == {(): 1} and "kuberay_" not in exporter.get("/metrics")


def test_nothing_is_charged_until_the_pods_owners_can_be_seen(api, start_ray_exporter):
    api.objects["pods"]["stays"]["metadata"]["creationTimestamp"] = stamp(time.time() - 3600)
    api.statuses["rayclusters"] = 503
    exporter = start_ray_exporter(api.env)
    eventually(
        lambda: (
            "Pod" in exporter.series("ray_state_age_seconds", "kind") and "503" in exporter.probe("/readyz")
        )
    )
    assert not exporter.series("ray_namespace_gpu_assigned_seconds_total", "namespace")
    api.fail(None)
    assert eventually(lambda: exporter.series(SECONDS, "name"))["stays"] >= 3600
