"""The pods bound to this node, as the API server has them."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter
from pathlib import Path

import msgspec
from prometheus_client import CollectorRegistry

from nearfit.kube.client import ApiServer
from nearfit.kube.informer import Informer
from nearfit.kube.objects import ObjectRef
from nearfit.model import concurrency, names
from nearfit.model.errors import NearfitError
from nearfit.model.quantities import parse_quantity
from nearfit.model.request import MOST_ANNOTATIONS
from nearfit.model.units import PodUid
from nearfit.runtime.tasks import TaskRunner

_MIRROR_OF = "kubernetes.io/config.mirror"


class _Resources(msgspec.Struct):
    requests: dict[str, str] = {}
    limits: dict[str, str] = {}


class _Container(msgspec.Struct, rename="camel"):
    name: str
    restart_policy: str = ""
    resources: _Resources = msgspec.field(default_factory=_Resources)


class _Spec(msgspec.Struct, rename="camel"):
    containers: list[_Container] = []
    init_containers: list[_Container] = []


class _Metadata(msgspec.Struct):
    uid: str
    name: str = ""
    namespace: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class _Status(msgspec.Struct):
    phase: str = ""


class _Pod(msgspec.Struct):
    metadata: _Metadata
    spec: _Spec
    status: _Status = msgspec.field(default_factory=_Status)


@dataclass(frozen=True, slots=True)
class Pod:
    annotations: Mapping[str, str]
    """Only those under nearfit.io/, and those in `NodePods.kept_annotations`."""
    concurrency_groups: concurrency.ConcurrencyGroups
    finished: bool
    namespace: str
    name: str
    api_uid: str
    """For a static pod, this differs from the UID that the kubelet uses."""
    labels: Mapping[str, str]
    """Only those that --pod-labels names."""
    limits: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    """The limits on our counted resources, by container."""
    memory_requests: Mapping[str, int] = field(default_factory=dict)
    """The bytes of memory requested, by container. Init containers other than sidecars are left out."""
    mirror_of: str = ""
    """The UID of the static pod that it claims to mirror. Any pod's author can write this."""
    whole_gpus: int = 0
    """The sum of its containers' limits on nvidia.com/gpu."""

    @property
    def reference(self) -> ObjectRef:
        return ObjectRef(self.namespace, self.name, self.api_uid)


def _parse(raw: msgspec.Raw, kept: Collection[str], kept_labels: Collection[str]) -> Pod:
    pod = msgspec.json.decode(raw, type=_Pod)
    annotations, labels = pod.metadata.annotations, pod.metadata.labels
    mirror_of, finished = annotations.get(_MIRROR_OF, ""), pod.status.phase in ("Succeeded", "Failed")
    # The kubelet limits how many pods run, but anyone can leave any number of finished ones on a node.
    if finished:
        annotations, pod.spec = {}, _Spec()
    # We keep one more annotation than the limit, so that a pod with too many is refused.
    ours = islice((key for key in annotations if key.startswith(names.PREFIX)), MOST_ANNOTATIONS + 1)
    init = [(container.name, container.restart_policy == "Always") for container in pod.spec.init_containers]
    containers = [*pod.spec.init_containers, *pod.spec.containers]
    lasting = [*(c for c in pod.spec.init_containers if c.restart_policy == "Always"), *pod.spec.containers]
    return Pod(
        {key: annotations[key] for key in (*ours, *kept) if key in annotations},
        concurrency.from_spec(init, (container.name for container in pod.spec.containers)),
        finished,
        pod.metadata.namespace,
        pod.metadata.name,
        pod.metadata.uid,
        {key: labels[key] for key in kept_labels if key in labels},
        {
            c.name: found
            for c in containers
            if (found := _amounts(c.resources.limits, names.COUNTED_RESOURCES))
        },
        {c.name: _amounts(c.resources.requests, ["memory"]).get("memory", 0) for c in lasting},
        mirror_of,
        sum(sum(_amounts(c.resources.limits, [names.WHOLE_GPU]).values()) for c in containers),
    )


def _amounts(quantities: Mapping[str, str], resources: Collection[str]) -> dict[str, int]:
    return {name: parse_quantity(quantities[name]) or 0 for name in resources if name in quantities}


class NodePods:
    def __init__(self, server: ApiServer, node_name: str, log_root: Path, labels: Collection[str]) -> None:
        self.server = server
        self.node_name = node_name
        self.kept_annotations: Collection[str] = ()
        self._log_root = log_root
        # They are keyed by the UID that the API server gave, which no author can choose.
        self._informer: Informer[str, Pod] = Informer(
            server,
            "/api/v1/pods",
            lambda raw: _parse(raw, self.kept_annotations, labels),
            attrgetter("api_uid"),
            field_selector=f"spec.nodeName={node_name}",
        )

    @classmethod
    def find(
        cls,
        environ: Mapping[str, str],
        registry: CollectorRegistry | None = None,
        log_root: Path = Path("/var/log"),
        labels: Collection[str] = (),
    ) -> "NodePods | None":
        """None where there is no API server to ask. Of a pod's labels, it keeps only `labels`."""
        server = ApiServer.find(environ, registry)
        if server is None:
            return None
        if not environ.get("NODE_NAME"):
            raise NearfitError(
                "NODE_NAME is not set, so this node's pods cannot be found on the API server. "
                "Set it from spec.nodeName, or pass --api-server=none."
            )
        return cls(server, environ["NODE_NAME"], log_root, labels)

    def start(self, tasks: TaskRunner) -> None:
        self._informer.start(tasks)

    def get(self, uid: PodUid) -> Pod | None:
        """Finds a pod by the UID that the kubelet uses."""
        pod = self._informer.items.get(uid)
        return pod if pod and not pod.mirror_of else self._mirror_of(uid)

    def unfinished(self) -> list[Pod]:
        return [pod for pod in list(self._informer.items.values()) if not pod.finished]

    def reference(self, uid: PodUid) -> ObjectRef | None:
        """None if there is no such pod. Raises NearfitError while that cannot be told."""
        is_current = self.is_current
        if pod := self.get(uid):
            return pod.reference
        if not is_current:
            raise NearfitError("the API server has not listed the node's pods")
        return None

    def evictable(self, uid: PodUid) -> ObjectRef | None:
        """None for an unknown pod, and for a static pod, whose eviction would only remove its mirror."""
        pod = self.get(uid)
        return pod.reference if pod and pod.api_uid == uid else None

    def _mirror_of(self, uid: PodUid) -> Pod | None:
        """A mirror counts only for the static pod of its own namespace and name, as the logs show them."""
        # A static pod's UID is a hash. Those that the API server gives have dashes.
        if "-" in uid:
            return None
        for pod in list(self._informer.items.values()):
            if pod.mirror_of == uid and os.path.isdir(
                f"{self._log_root}/pods/{pod.namespace}_{pod.name}_{uid}"
            ):
                return pod
        return None

    @property
    def error(self) -> str:
        return self._informer.error

    @property
    def is_current(self) -> bool:
        return self._informer.is_current
