"""Evicting a pod through the Eviction API."""

from nearfit.kube.client import ApiServer
from nearfit.kube.objects import ObjectRef


def evict(server: ApiServer, pod: ObjectRef) -> bool:
    """Honours disruption budgets, and spares a newer pod of the same name. False if the pod has gone."""
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"namespace": pod.namespace, "name": pod.name},
        "deleteOptions": {"preconditions": {"uid": pod.uid}},
    }
    path = f"/api/v1/namespaces/{pod.namespace}/pods/{pod.name}/eviction"
    return server.send("create pods/eviction", path, eviction)
