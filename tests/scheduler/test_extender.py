"""The real process, called as kube-scheduler calls it."""

import http.client
import json
import ssl
import subprocess
import time
import urllib.parse

import pytest
import yaml
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from tests.support.node import COUNT, HOST, MEMORY, PERCENT, WHOLE, nearfit
from tests.support.scheduler import node_object, planned_gpus, stored_pod
from tests.support.values import machine
from tests.support.waiting import eventually

TWO = machine([(8, 0), (8, 1)], {0: 8, 1: 8})
UNSCHEDULABLE = {"status": {"conditions": [{"type": "PodScheduled", "reason": "Unschedulable"}]}}
SOFT = {"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1}]}}}


def put(api, *objects):
    for found in objects:
        api.put(f"{found['kind'].lower()}s", found["metadata"]["name"], found)
    return objects[-1]


@pytest.fixture
def scheduler(api_server, start_scheduler):
    put(api_server, node_object("a", TWO), node_object("b", TWO))
    return start_scheduler(api_server.env).ready()


def test_one_node_is_reserved_and_the_plan_goes_with_the_binding(scheduler, api_server):
    pods = [put(api_server, stored_pod(f"p{n}", {MEMORY: 5})) for n in range(5)]
    answers = [scheduler.filter(found, "a", "b") for found in pods]
    assert answers[:4] == [["a"], ["a"], ["b"], ["b"]]
    assert "5 GiB" in answers[4]["a"] and "3" in answers[4]["a"]
    assert scheduler.filter(pods[0], "a", "b") == ["a"]

    assert [scheduler.bind(found, "a") for found in pods[:2]] == ["", ""]
    assert [planned_gpus(binding) for binding in api_server.written("binding")] == [["GPU-0"], ["GPU-1"]]
    assert "no longer fits a" in scheduler.bind(pods[4], "a")
    eventually(lambda: scheduler.series("scheduler_pods", "state")["reserved"] == 2)
    assert "already on node 'a'" in scheduler.bind(pods[0], "b")
    eventually(
        lambda: (
            scheduler.series("scheduler_plugin_duration_seconds_count", "step", "plugin")["filter", "GpuFit"]
            == 7
        )
    )
    assert scheduler.series("scheduler_calls_total", "verb", "result")["bind", "error"] == 2


def test_a_pod_with_preferences_gets_every_node_and_is_checked_when_it_is_bound(scheduler, api_server):
    put(api_server, stored_pod("old", {MEMORY: 2}, nodeName="b"))
    first, second = (put(api_server, stored_pod(name, {MEMORY: 8}, **SOFT)) for name in ("first", "second"))
    eventually(
        lambda: (
            scheduler.filter(stored_pod("wide", {MEMORY: 16, "nearfit.io/gpu-count": 2}, **SOFT), "b")
            != ["b"]
        )
    )
    scheduler.filter(stored_pod("wide", {MEMORY: 99}), "b")
    assert scheduler.filter(first, "a", "b") == scheduler.filter(second, "a", "b") == ["a", "b"]
    spreading = stored_pod("s", {MEMORY: 1}, annotations={"nearfit.io/gpu-policy": "spread"})
    _, scores = scheduler.post("prioritize", {"Pod": spreading, "NodeNames": ["a", "b"]})
    assert scores == [{"Host": "a", "Score": 10}, {"Host": "b", "Score": 0}]

    assert scheduler.bind(first, "b") == ""
    assert "no longer fits b" in scheduler.bind(second, "b")


def test_whole_node_objects_are_answered_in_kind(scheduler):
    nodes = {"items": [node_object(name, TWO) for name in "ba"]}
    _, reply = scheduler.post(
        "filter", {"Pod": stored_pod("p", {MEMORY: 1}), "Nodes": nodes, "NodeNames": None}
    )
    assert reply["Nodes"]["items"] == nodes["items"][1:]


def test_a_refused_binding_releases_its_reservation_and_an_unanswered_one_keeps_it(scheduler, api_server):
    wide = {MEMORY: 16, "nearfit.io/gpu-count": 2}
    found = put(api_server, stored_pod("p", wide))
    for status, reserved in ((409, 0), (503, 1)):
        api_server.statuses["binding"] = status
        assert scheduler.filter(found, "a") == ["a"]
        assert str(status) in scheduler.bind(found, "a")
        assert scheduler.series("scheduler_pods", "state")["reserved"] == reserved


def test_nodes_without_a_usable_state_are_left_out_with_that_reason(scheduler, api_server):
    bad = [
        node_object("none", None),
        node_object("old", TWO, time.time() - 400),
        node_object("cut", '{"vers'),
    ]
    put(api_server, *bad, node_object("aging", TWO, time.time() - 358))
    names = ["none", "old", "cut", "aging"]
    eventually(lambda: scheduler.series("scheduler_nodes", "books") == {"usable": 2, "unusable": 5})

    reasons = scheduler.filter(stored_pod("p", {MEMORY: 1}), *names)

    for name, word in zip(
        names, ("no nearfit.io/books annotation", "stale", "malformed", "stale"), strict=True
    ):
        assert word in reasons[name]
    assert scheduler.filter(stored_pod("p", {MEMORY: 1}), *names, "b") == ["b"]
    assert sorted(scheduler.filter(stored_pod("plain", {"cpu": 1}), *names)) == sorted(names)


def test_bad_input_fails_that_request_with_the_cause(scheduler):
    good = stored_pod("p", {MEMORY: 1})
    for verb in ("filter", "prioritize", "preempt", "bind"):
        for body in (b"", b"{", b"[]", b"\xff", b"{}", b'{"Pod": 1}', b'{"x":' + b"[" * 100_000):
            status, reply = scheduler.post(verb, body)
            assert status == 400 and "malformed" in reply["Error"], (verb, body[:9])
    assert "node 'nowhere'" in scheduler.filter(good, "a", "nowhere")
    assert "no pod with the UID 'p'" in scheduler.bind(good, "a")
    assert "numa-policy" in scheduler.filter(
        stored_pod("p", {MEMORY: 1}, annotations={"nearfit.io/numa-policy": "x"}), "a"
    )
    assert "'lots'. Write a whole" in scheduler.filter(stored_pod("p", {MEMORY: "lots"}), "a")
    # As in HAMi#2284.
    assert "looks like bytes. Write 16" in scheduler.filter(stored_pod("p", {MEMORY: "16Gi"}), "a")
    assert scheduler.filter(good, "a") == ["a"]


def test_a_body_over_64_mib_is_refused_before_it_is_sent(scheduler):
    connection = http.client.HTTPConnection(urllib.parse.urlsplit(scheduler.url()).netloc, timeout=10)
    connection.request("POST", "/filter", headers={"Content-Length": str((64 << 20) + 1)})
    response = connection.getresponse()
    assert response.status == 413 and "64 MiB" in json.load(response)["Error"]
    connection.close()


def test_the_reason_names_the_closest_of_many_nodes(scheduler, api_server):
    """As in kubernetes#84869: the amount asked, and the best that any NUMA node has."""
    nodes = [node_object(f"n{n}", machine([(8, 0)], {0: 5 + (n == 17), 1: 5})) for n in range(30)]
    put(api_server, *nodes)
    eventually(lambda: scheduler.series("scheduler_nodes", "books")["usable"] == 32)
    reasons = scheduler.filter(stored_pod("p", {MEMORY: 1, HOST: 7}), *(f"n{n}" for n in range(30)))
    [reason] = set(reasons.values())
    assert len(reasons) == 30 and "7 GiB" in reason and "6" in reason and "n17, the closest" in reason


def test_while_the_api_server_is_away_nothing_is_reserved_and_afterwards_no_deletion_is_missed(
    scheduler, api_server
):
    put(api_server, *(stored_pod(name, {MEMORY: 5}, nodeName="a") for name in "xy"))
    new = stored_pod("p", {MEMORY: 5})
    eventually(lambda: scheduler.filter(new, "a") != ["a"])
    api_server.fail(503)
    api_server.statuses = {"pods": 503}
    eventually(
        lambda: "cannot follow the API server" in (said := scheduler.filter(new, "b")) and "pods" in said
    )
    assert not scheduler.is_ready() and scheduler.probe("/healthz") == "ok\n"
    del api_server.objects["pods"]["x"]
    api_server.fail(None)
    eventually(lambda: scheduler.filter(new, "a") == ["a"])


def test_a_preemptor_evicts_once_keeps_its_nomination_and_is_requeued(api_server, start_scheduler):
    put(api_server, node_object("a", TWO))
    scheduler = start_scheduler(api_server.env).ready()
    for n in range(2):
        on_gpu = {"nearfit.io/gpu-uuid": f"GPU-{n}"}
        put(api_server, stored_pod(f"p{n}", {MEMORY: 5}, nodeName="a", priority=n, annotations=on_gpu))
    high, competitor = stored_pod("high", {MEMORY: 6}, priority=9), stored_pod("competitor", {MEMORY: 4})
    eventually(lambda: scheduler.filter(competitor, "a") != ["a"])
    for _ in range(3):
        assert "their capacity is reserved for this pod" in scheduler.filter(high, "a")["a"]
    # The requeuer goes by priority, so it has passed over the preemptor by the time it requeues the marker.
    put(api_server, high | UNSCHEDULABLE, stored_pod("marker", {MEMORY: 1}) | UNSCHEDULABLE)
    eventually(lambda: api_server.events("p0") and api_server.written("marker"))
    assert [found["metadata"]["name"] for found in api_server.written("eviction")] == ["p0"]
    assert not api_server.written("high")

    api_server.put("pods", "p0", None)

    eventually(lambda: api_server.written("high"))
    assert scheduler.filter(competitor, "a") != ["a"]
    assert scheduler.filter(high, "a") == ["a"]


def test_a_preemptor_looks_beyond_the_offered_nodes_and_its_cpu_is_reserved(scheduler, api_server):
    wide = {MEMORY: 16, "nearfit.io/gpu-count": 2}
    put(
        api_server,
        stored_pod("dear", wide, nodeName="a", priority=5),
        stored_pod("cheap", wide, nodeName="b"),
    )
    eventually(lambda: scheduler.filter(stored_pod("probe", {MEMORY: 1}), "b") != ["b"])
    high, plain = stored_pod("high", {MEMORY: 8}, priority=9), stored_pod("plain", {})
    for found in (high, plain):
        found["spec"]["containers"][0]["resources"]["requests"] = {"cpu": "40"}

    assert "pods on b are terminating" in scheduler.filter(high, "a")["a"]

    assert eventually(lambda: api_server.written("eviction"))[0]["metadata"]["name"] == "cheap"
    assert scheduler.filter(plain, "a", "b") == ["a"]
    assert "already on node 'a'" in scheduler.filter(stored_pod("dear", wide), "a")


def test_a_disruption_budget_protects_a_victim_until_it_is_deleted(api_server, start_scheduler):
    budget = {"kind": "PodDisruptionBudget", "metadata": {"name": "all"}, "spec": {"selector": {}}}
    put(api_server, budget, node_object("a", machine([(8, 0)])), stored_pod("low", {MEMORY: 8}, nodeName="a"))
    scheduler, high = start_scheduler(api_server.env).ready(), stored_pod("high", {MEMORY: 8}, priority=9)
    assert "8 GiB" in scheduler.filter(high, "a")["a"] and scheduler.series("scheduler_victims_total") == {
        (): 0
    }

    api_server.put("poddisruptionbudgets", "all", None)

    eventually(lambda: scheduler.filter(high, "a") and api_server.written("eviction"))


def test_the_scrape_is_openmetrics_on_request(scheduler):
    scheduler.filter(stored_pod("p", {MEMORY: 1}), "a")
    connection = http.client.HTTPConnection(urllib.parse.urlsplit(scheduler.url()).netloc, timeout=10)
    connection.request("GET", "/metrics", headers={"Accept": "application/openmetrics-text; version=1.0.0"})
    response = connection.getresponse()
    families = {family.name for family in text_string_to_metric_families(response.read().decode())}
    connection.close()
    assert response.headers["Content-Type"].startswith("application/openmetrics-text")
    assert {
        "nearfit_scheduler_calls",
        "nearfit_scheduler_call_duration_seconds",
        "nearfit_dispatcher_leader",
    } <= families


def test_a_pod_that_cannot_be_requeued_does_not_hold_up_others(scheduler, api_server):
    api_server.statuses["first"] = 422
    put(
        api_server,
        stored_pod("first", {MEMORY: 1}, priority=1) | UNSCHEDULABLE,
        stored_pod("second", {MEMORY: 1}) | UNSCHEDULABLE,
    )
    eventually(
        lambda: (
            api_server.written("second") and "could not requeue default/first" in scheduler.log.read_text()
        )
    )


def test_the_preempt_verb_answers_with_one_node_and_victims_that_free_a_real_fit(scheduler, api_server):
    sizes = {"x": 3, "y": 5, "z": 6}
    put(api_server, *(stored_pod(name, {MEMORY: size}, nodeName="a") for name, size in sizes.items()))
    eventually(lambda: scheduler.filter(stored_pod("probe", {MEMORY: 3}), "a") != ["a"])
    proposed = {"a": {"Pods": [{"UID": "x"}, {"UID": "y"}], "NumPDBViolations": 0}}

    def answer(name, **fields):
        body = {"Pod": stored_pod(name, {MEMORY: 8}, priority=1, **fields), "NodeNameToMetaVictims": proposed}
        return scheduler.post("preempt", body)[1]["NodeNameToMetaVictims"]

    assert answer("meek", preemptionPolicy="Never") == {}
    assert answer("high") == {"a": {"Pods": [{"UID": "z"}], "NumPDBViolations": 0}}
    assert not api_server.written("eviction")


def test_explain_goes_node_by_node(api_server):
    put(
        api_server,
        node_object("a", TWO),
        node_object("b", machine([(4, 0)])),
        stored_pod("p", {MEMORY: 5, HOST: 2}),
    )

    rows = json.loads(nearfit("explain", "default/p", "-o", "json", env=api_server.env).stdout)["nodes"]

    assert [(row["node"], row["fits"]) for row in rows] == [("a", True), ("b", False), ("n", False)]
    assert rows[0]["detail"] == "'main' on GPU 0; 2 GiB on NUMA node 0" and "never fit" in rows[1]["detail"]
    assert "fits 1 of 3 nodes" in nearfit("explain", "p", env=api_server.env).stdout
    missing = nearfit("explain", "p", "-n", "other", env=api_server.env)
    assert missing.returncode == 1 and "Check the name, and -n" in missing.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--listen=:0"], "would let others bind pods"),
        (["--tls-cert=/a"], "needs all of"),
        (["--tls-cert=/a", "--tls-key=/b", "--tls-client-ca=/c"], "cannot load"),
        (["--policy=tight"], "least-fragmentation"),
        ([], "Set KUBECONFIG"),
    ],
)
def test_it_refuses_to_start_with_the_fix(flags, cause, tmp_path):
    result = nearfit("scheduler", *flags, env={"HOME": str(tmp_path)}, timeout=60)
    assert result.returncode == 1 and cause in result.stderr


def test_with_tls_only_a_caller_with_a_certificate_gets_in(api_server, start_scheduler, tmp_path):
    def certificate(name):
        files = [tmp_path / f"{name}.{suffix}" for suffix in ("crt", "key")]
        command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=x -addext subjectAltName=IP:127.0.0.1"
        subprocess.run(
            [*command.split(), "-out", files[0], "-keyout", files[1]], check=True, capture_output=True
        )
        return files

    server, client, stranger = map(certificate, ("server", "client", "stranger"))
    scheduler = start_scheduler(
        api_server.env, tls_cert=server[0], tls_key=server[1], tls_client_ca=client[0]
    )

    def status(files):
        context = ssl.create_default_context(cafile=server[0])
        if files:
            context.load_cert_chain(*files)
        connection = http.client.HTTPSConnection(
            urllib.parse.urlsplit(scheduler.url()).netloc, context=context
        )
        try:
            connection.request("GET", "/healthz")
            return connection.getresponse().status
        except OSError:
            return None
        finally:
            connection.close()

    assert list(map(status, (client, stranger, None))) == [200, None, None]


def test_the_printed_config_follows_the_settings():
    config = yaml.safe_load(
        nearfit("scheduler", "--print-config", "--listen=[::1]:7", "--scheduler-name=x").stdout
    )
    assert (config["extenders"][0]["urlPrefix"], config["profiles"][0]["schedulerName"]) == (
        "http://[::1]:7",
        "x",
    )
    [fit] = config["profiles"][0]["pluginConfig"]
    assert set(fit["args"]["ignoredResources"]) == {MEMORY, PERCENT, COUNT, WHOLE}
