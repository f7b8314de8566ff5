"""The changes that convert a document's pods. The chart's convert-policy.yaml holds the same rule in CEL."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from nearfit.convert import hami, kai
from nearfit.convert.request import GpuRequest
from nearfit.convert.values import Change, Note, Path, Unconvertible, map_at, text_of
from nearfit.convert.workloads import Pod, find_pods, maps_in
from nearfit.model import names
from nearfit.model.errors import quote
from nearfit.model.quantities import parse_quantity

_OURS = (names.GPU_MEMORY, names.GPU_PERCENT, names.GPU_COUNT)
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


@dataclass(slots=True)
class Conversion:
    changes: list[Change] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    refusals: list[Unconvertible] = field(default_factory=list)


def convert(document: object, scheduler_name: str) -> Conversion:
    """Converts each pod entirely or not at all."""
    result = Conversion()
    pods = list(find_pods(document))
    for pod in pods:
        notes: list[Note] = []
        try:
            changes = list(_convert_pod(document, pod, scheduler_name, notes))
        except Unconvertible as refusal:
            result.refusals.append(refusal)
        else:
            result.changes += (change for change in changes if change.remove or change.put)
            result.notes += notes
    result.refusals += (*_outside_pods(document, pods), *_in_text(document))
    if pods and not result.refusals:
        # KServe, Argo Workflows and Volcano name the scheduler outside any pod.
        specs = {pod.spec for pod in pods}
        for at in (at for at, _ in maps_in(document) if at not in specs):
            result.changes += _rename_scheduler(document, at, scheduler_name, result.notes)
    return result


def _convert_pod(document: object, pod: Pod, scheduler_name: str, notes: list[Note]) -> Iterator[Change]:
    requests = {
        at: hami.read_resources(map_at(document, at), at, notes)
        for at in pod.resources
        if hami.asks(map_at(document, at))
    }
    annotations = map_at(document, pod.annotations) if pod.annotations else {}
    if asked := next((key for key in kai.REQUESTS if key in annotations), None):
        request = kai.read_annotations(annotations, pod.annotations, notes)
        if requests or any(_entries(document, at, names.WHOLE_GPU) for at in pod.resources):
            raise Unconvertible(
                (*pod.annotations, asked),
                f"the pod has both {asked} and a container with nvidia.com/ resources. Keep one of them.",
            )
        requests[_fraction_container(document, pod)] = request
        yield Change(pod.annotations, tuple(key for key in kai.ANNOTATIONS if key in annotations))
    for at, request in requests.items():
        yield from _write_resources(document, at, request)

    has_whole_gpus = any(
        names.WHOLE_GPU in requests[at].as_resources()
        if at in requests
        else any(parse_quantity(text) != 0 for text in _entries(document, at, names.WHOLE_GPU).values())
        for at in pod.resources
    )
    yield hami.convert_annotations(
        annotations, pod.annotations, requests.values(), notes, has_whole_gpus=has_whole_gpus
    )
    if pod.spec and any(request.is_slice for request in requests.values()):
        notes += _ray_notes(document, (*pod.spec[:-2], "rayStartParams"))
    if pod.labels and kai.QUEUE_LABEL in map_at(document, pod.labels):
        text = f"{kai.QUEUE_LABEL} is not carried over. Use a ResourceQuota or Kueue for the queue's quota."
        notes.append(Note((*pod.labels, kai.QUEUE_LABEL), text))
    if pod.spec is not None:
        yield from _rename_scheduler(document, pod.spec, scheduler_name, notes)


def _rename_scheduler(document: object, at: Path, new: str, notes: list[Note]) -> Iterator[Change]:
    old = map_at(document, at).get("schedulerName")
    if old in (hami.SCHEDULER, kai.SCHEDULER) and old != new:
        lost = " KAI's queues and gang scheduling are not carried over." if old == kai.SCHEDULER else ""
        notes.append(Note((*at, "schedulerName"), f"{old} becomes {new}.{lost}"))
        yield Change(at, put={"schedulerName": new})


def _ray_notes(document: object, parameters: Path) -> Iterator[Note]:
    """KubeRay counts a group's GPUs from nvidia.com/gpu, which a slice does not have."""
    is_ray = parameters[-2:-1] == ("headGroupSpec",) or parameters[-3:-2] == ("workerGroupSpecs",)
    if is_ray and "num-gpus" not in map_at(document, parameters):
        yield Note(parameters, "Ray will not count a slice as a GPU. Add num-gpus to rayStartParams.")


def _entries(document: object, resources: Path, name: str) -> dict[Path, str]:
    sections = ((*resources, section) for section in hami.SECTIONS)
    return {
        (*at, name): text_of(map_at(document, at)[name]) for at in sections if name in map_at(document, at)
    }


def _fraction_container(document: object, pod: Pod) -> Path:
    name = map_at(document, pod.annotations).get(kai.CONTAINER)
    for at in pod.resources:
        if map_at(document, at[:-1]).get("name") == name if name is not None else at[-3] == "containers":
            return at
    raise Unconvertible(
        (*pod.annotations, kai.CONTAINER),
        f"the pod has no container {quote(text_of(name))}. Name one of its containers in {kai.CONTAINER}.",
    )


def _write_resources(document: object, at: Path, request: GpuRequest) -> Iterator[Change]:
    for name in _OURS:
        for place in _entries(document, at, name):
            raise Unconvertible(
                place, f"the container has both {name} and HAMi's or KAI's request. Keep one of them."
            )
    replaced = (*hami.RESOURCES, names.WHOLE_GPU) if request.is_slice else hami.RESOURCES
    for section in hami.SECTIONS:
        entries = map_at(document, (*at, section))
        remove = tuple(name for name in entries if name in replaced)
        # Kubernetes needs a limit for an extended resource, and copies it to the requests.
        if remove or section == "limits":
            put = {name: amount for name, amount in request.as_resources().items() if name not in entries}
            yield Change((*at, section), remove, put, hami.SUCCESSORS)


def _outside_pods(document: object, pods: list[Pod]) -> Iterator[Unconvertible]:
    read = {(*at, section) for pod in pods for at in pod.resources for section in hami.SECTIONS}
    read |= {pod.annotations for pod in pods if pod.annotations}
    for at, entries in maps_in(document):
        if at in read:
            continue
        for key, value in entries.items():
            if key.removeprefix("limits.").removeprefix("requests.") in hami.RESOURCES:
                yield Unconvertible(
                    (*at, key),
                    f"{key} is not in a container's resources. Rewrite it by hand; docs/converting.md has "
                    "the rule, and docs/quotas.md covers quotas.",
                )
            elif at[-1:] == ("annotations",) and (key in kai.REQUESTS or hami.restricts(key, value)):
                yield Unconvertible(
                    (*at, key),
                    f"{key} is not on a pod or a pod template. Move it to the template's annotations, or "
                    "rewrite it by hand.",
                )


def _in_text(document: object) -> Iterator[Unconvertible]:
    """Finds a request in a string, as in Argo's podSpecPatch or a manifest in a ConfigMap."""
    for at, entries in maps_in(document):
        for key, value in entries.items():
            texts = [
                item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)
            ]
            name = next((name for text in texts for name in hami.RESOURCES if name in text), None)
            if name and key != _LAST_APPLIED:
                yield Unconvertible(
                    (*at, key),
                    f"this text names {name}, and text is not converted. If it is a request, rewrite it by "
                    "hand; docs/converting.md has the rule.",
                )
