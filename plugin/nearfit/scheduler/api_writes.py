"""The scheduler's writes to the API server. Each request runs on the event loop's default executor."""

import asyncio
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


def reference(pod: Pod) -> ObjectRef:
    return ObjectRef(pod.namespace, pod.name, pod.uid)


async def bind(server: ApiServer, planned: Pod) -> None:
    """The Binding carries the plan, so the node never sees the pod without it."""
    annotations = {
        key: planned.annotations[key] for key in (names.PLAN, names.BOUND_WITH) if key in planned.annotations
    }
    binding = {
        "apiVersion": "v1",
        "kind": "Binding",
        "metadata": {"name": planned.name, "uid": planned.uid, "annotations": annotations},
        "target": {"kind": "Node", "name": planned.node},
    }
    if not await asyncio.to_thread(server.send, "create pods/binding", f"{_path(planned)}/binding", binding):
        raise Rejected("the pod no longer exists")


async def annotate(
    server: ApiServer, pod: Pod, annotations: Mapping[str, str | None], **more: object
) -> None:
    """The patch names the pod's UID, so it cannot reach a newer pod of the same name."""
    patch = {"metadata": {"uid": pod.uid, "annotations": annotations}, **more}
    await asyncio.to_thread(server.send, "patch pods", _path(pod), patch)


async def requeue(
    server: ApiServer, pod: Pod, now: float, annotations: Mapping[str, str] | None = None
) -> None:
    """Any change to a pod makes kube-scheduler try it again. The pod must have no gate but ours."""
    ungated = {"spec": {"schedulingGates": None}} if pod.gates else {}
    usual = {names.WOKEN: f"{now:.3f}", names.TICKET: None, names.PROPOSAL: None}
    await annotate(server, pod, {**usual, **(annotations or {})}, **ungated)


async def evict_victims(server: ApiServer, events: EventRecorder, order: Evict) -> None:
    for pod in order.marks:
        await annotate(server, pod, {names.ENDING: pod.uid})
    last = {pod.uid for pod in order.marks}
    for victim in sorted(order.victims, key=lambda pod: pod.uid in last):
        if await asyncio.to_thread(evict, server, reference(victim)):
            events.record(reference(victim), Event(order.reason, order.message), victim.node)
