"""The real `nearfit scheduler` process, and the objects that it reads."""

import collections
import contextlib
import json
import os
import subprocess
import time
import urllib.error
import urllib.request

import yaml

from nearfit.formats.annotation import encode
from nearfit.kube.client import ApiServer
from nearfit.model.state import NodeState
from tests.support.cluster import container, pod
from tests.support.node import COUNT, GIB, HOST, MEMORY, PERCENT, WHOLE, Service, nearfit
from tests.support.waiting import eventually

BOOKS, PLAN = "nearfit.io/books", "nearfit.io/plan"
GATED = {"schedulingGates": [{"name": "nearfit.io/dispatch"}]}


class Scheduler(Service):
    def __init__(self, log, env, **flags):
        super().__init__({"listen": "127.0.0.1:0"} | flags, log, env, "scheduler")

    def post(self, verb, body):
        """Returns the HTTP status and the reply."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(f"{self.url()}/{verb}", data, 60) as response:
                return response.status, json.load(response)
        except urllib.error.HTTPError as error:
            return error.code, json.load(error)

    def filter(self, found, *nodes):
        """Returns the error if there is one, or else the nodes that pass, or else each node's reason."""
        _, reply = self.post("filter", {"Pod": found, "Nodes": None, "NodeNames": nodes})
        return reply["Error"] or reply["NodeNames"] or reply["FailedAndUnresolvableNodes"]

    def bind(self, found, node):
        metadata = found["metadata"]
        names = {
            "PodName": metadata["name"],
            "PodNamespace": metadata["namespace"],
            "PodUID": metadata["uid"],
        }
        return self.post("bind", names | {"Node": node})[1]["Error"]


def node_object(name, state, published=None, labels=None, cpu=64):
    """`state` may be a NodeState, an empty machine, the annotation's text, or None."""
    room = {"cpu": str(cpu), "memory": "512Gi", "pods": "110"}
    if state and not isinstance(state, str):
        state = state if isinstance(state, NodeState) else NodeState(state)
        gpus, numa = state.machine.gpus, state.machine.numa
        totals = {MEMORY: sum(gpu.allocatable for gpu in gpus) // GIB, PERCENT: 100 * len(gpus), COUNT: 1000}
        totals[HOST] = sum(node.allocatable for node in numa) // GIB
        totals |= {WHOLE: whole} if (whole := sum(gpu.can_be_whole for gpu in gpus)) else {}
        room |= {key: str(total) for key, total in totals.items()}
        state = encode(state, published or time.time())
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels or {}, "annotations": {BOOKS: state} if state else {}},
        "status": {"allocatable": room, "capacity": room},
    }


def our_pod(name, limits, **fields):
    return pod(name, container(limits), **{"schedulerName": "nearfit"} | fields)


def pod_group(name, least, **spec):
    kind = {"apiVersion": "scheduling.x-k8s.io/v1alpha1", "kind": "PodGroup"}
    return kind | {"metadata": {"name": name}, "spec": {"minMember": least, **spec}}


def gang(name, count, limits, gated=True, **fields):
    fields = {"labels": {"scheduling.x-k8s.io/pod-group": name}} | (GATED if gated else {}) | fields
    return [our_pod(f"{name}-{number}", limits, **fields) for number in range(count)]


def stored_pod(name, limits, uid=None, **fields):
    """Returns a pod as the API server stores it."""
    found = our_pod(name, limits, **fields)
    found["metadata"] |= {"uid": uid or name, "namespace": "default"}
    return found


def planned_gpus(found):
    return json.loads(found["metadata"]["annotations"][PLAN])["gpus"]["main"]


@contextlib.contextmanager
def kube_scheduler(directory, change=lambda config: None):
    """Runs the stock kube-scheduler with the configuration that nearfit prints."""
    config = yaml.safe_load(nearfit("scheduler", "--print-config").stdout)
    change(config)
    (directory / "kube-scheduler.yaml").write_text(json.dumps(config))
    command = ["kube-scheduler", "--secure-port=0", f"--config={directory}/kube-scheduler.yaml"]
    with (
        (directory / "kube-scheduler.log").open("w") as log,
        subprocess.Popen(command, stderr=log) as process,
    ):
        try:
            eventually(lambda: "acquired lease" in (directory / "kube-scheduler.log").read_text(), 60)
            yield process
        finally:
            process.terminate()


def create_all(objects):
    """This is faster than kubectl, which keeps to 5 requests a second after its first 300."""
    server = ApiServer.required(os.environ)
    for found in objects:
        namespace = found["metadata"].get("namespace", "default")
        root = "/api/v1" if found["apiVersion"] == "v1" else f"/apis/{found['apiVersion']}"
        path = "nodes" if found["kind"] == "Node" else f"namespaces/{namespace}/{found['kind'].lower()}s"
        assert server.send("create", f"{root}/{path}", found)


def remove_made_up(nodes=True):
    """Deletes all pods at once, and the nodes that have no kubelet."""
    server = ApiServer.required(os.environ)
    queries = {"namespaces/default/pods": {"gracePeriodSeconds": 0}}
    queries |= {"nodes": {"fieldSelector": "metadata.name!=lab"}} if nodes else {}
    for path, query in queries.items():
        with server.request("delete", "DELETE", f"/api/v1/{path}", params=query, timeout=300) as response:
            response.read()


def planned_use(pods):
    """Sums the bound pods' plans in GiB, by node and by GPU or NUMA node."""
    totals = collections.Counter()
    for found in pods:
        if PLAN in found["metadata"].get("annotations", {}) and (node := found["spec"].get("nodeName")):
            plan = json.loads(found["metadata"]["annotations"][PLAN])
            limits = found["spec"]["containers"][0]["resources"]["limits"]
            gpus = plan["gpus"].get("main", ())
            totals.update({(node, uuid): int(limits[MEMORY]) // len(gpus) for uuid in gpus})
            totals.update({(node, numa): size // GIB for numa, size in plan["numa"].items()})
    return totals
