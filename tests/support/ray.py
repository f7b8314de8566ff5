"""The real `nearfit ray-exporter` process, and objects as KubeRay writes them."""

import json
from datetime import UTC, datetime

from tests.support.cluster import kubectl
from tests.support.node import Service

KINDS = ("RayCluster", "RayJob", "RayService")


class RayExporter(Service):
    def __init__(self, log, env, **flags):
        super().__init__({"metrics-address": "127.0.0.1:0"} | flags, log, env, "ray-exporter")


def stamp(seconds):
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def condition(kind, holds=True, since=1):
    return {"type": kind, "status": str(holds), "lastTransitionTime": stamp(since)}


def ray_object(kind, name, made_by=None, spec=None, **metadata):
    keys = ("ray.io/originated-from-crd", "ray.io/originated-from-cr-name")
    metadata = {
        "name": name,
        "namespace": "default",
        "labels": dict(zip(keys, made_by or (), strict=False)),
    } | metadata
    return {"apiVersion": "ray.io/v1", "kind": kind, "metadata": metadata, "spec": spec or {}}


def stored(kind, name, status=None, uid=None, created=1000, **fields):
    """Returns the object as the API server stores it."""
    found = ray_object(kind, name, uid=uid or f"uid-{name}", creationTimestamp=stamp(created), **fields)
    return found | ({} if status is None else {"status": status})


def pod_labels(cluster):
    own = {"cluster": cluster, "node-type": "worker", "group": "gpus", "is-ray-node": "yes"}
    return {f"ray.io/{key}": value for key, value in own.items()}


def install_crds():
    """Installs stand-ins for KubeRay's CRDs, which accept any spec and status."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    version = {
        "name": "v1",
        "served": True,
        "storage": True,
        "schema": schema,
        "subresources": {"status": {}},
    }
    for kind in KINDS:
        plural = f"{kind.lower()}s"
        spec = {
            "group": "ray.io",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [version],
        }
        crd = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "spec": spec}
        kubectl("apply", "-f", "-", stdin=json.dumps(crd | {"metadata": {"name": f"{plural}.ray.io"}}))
    kubectl("wait", "--for=condition=Established", "crd", "--all")
