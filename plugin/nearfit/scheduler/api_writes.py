"""What the scheduler writes to the API server. Each call blocks."""

from collections.abc import Mapping
from urllib.parse import quote

from nearfit.kube.client import ApiServer, Rejected
from nearfit.kube.events import Event, EventRecorder
from nearfit.kube.eviction import evict
from nearfit.kube.objects import ObjectRef
from nearfit.model import names
from nearfit.scheduler.framework.pods import Pod
from nearfit.scheduler.queue.effects import Evict


def _path(pod: Pod) -> str:
    return f"/api/v1/namespaces/{quote(pod.namespace, '')}/pods/{quote(pod.name, '')}"


def bind(server: ApiServer, planned: Pod) -> None:
    """The plan reaches the pod in the same write."""
    notes = {
        key: planned.annotations[key] for key in (names.PLAN, names.BOUND_WITH) if key in planned.annotations
    }
    binding = {
        "apiVersion": "v1",
        "kind": "Binding",
        "metadata": {"name": planned.name, "uid": planned.uid, "annotations": notes},
        "target": {"kind": "Node", "name": planned.node},
    }
    if not server.send("create pods/binding", f"{_path(planned)}/binding", binding):
        raise Rejected("the pod has gone")


def annotate(server: ApiServer, pod: Pod, annotations: Mapping[str, str | None], **more: object) -> None:
    """With its UID, the write cannot reach a newer pod of the same name."""
    server.send("patch pods", _path(pod), {"metadata": {"uid": pod.uid, "annotations": annotations}, **more})


def requeue(server: ApiServer, pod: Pod, now: float, notes: Mapping[str, str] | None = None) -> None:
    """Any change to a pod makes kube-scheduler try it again. It must have no gate but ours."""
    ungated = {"spec": {"schedulingGates": None}} if pod.gates else {}
    usual = {names.WOKEN: f"{now:.3f}", names.TICKET: None, names.PROPOSAL: None}
    annotate(server, pod, {**usual, **(notes or {})}, **ungated)


def name_of(pod: Pod) -> ObjectRef:
    return ObjectRef(pod.namespace, pod.name, pod.uid)


def end(server: ApiServer, events: EventRecorder, order: Evict) -> None:
    for pod in order.marks:
        annotate(server, pod, {names.ENDING: pod.uid})
    last = {pod.uid for pod in order.marks}
    for victim in sorted(order.victims, key=lambda pod: pod.uid in last):
        if evict(server, name_of(victim)):
            events.record(name_of(victim), Event(order.reason, order.message), victim.node)
