"""The informers for PodGroups and for their members that have succeeded."""

import asyncio
import logging
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple
from urllib.parse import quote as in_path

import msgspec

from nearfit.kube.client import ApiServer
from nearfit.kube.informer import Informer
from nearfit.model import names
from nearfit.model.errors import quote
from nearfit.model.units import PodUid
from nearfit.runtime.tasks import TaskRunner
from nearfit.scheduler.api_objects import PODS
from nearfit.scheduler.cache.gangs import Gangs, PodGroup
from nearfit.scheduler.framework.pods import GangName
from nearfit.scheduler.queue.effects import SetStatus

log = logging.getLogger(__name__)

API_VERSION = "scheduling.x-k8s.io/v1alpha1"
LARGEST_GANG = 2000
_GROUPS = f"/apis/{API_VERSION}/podgroups"
_SUCCEEDED = "status.phase=Succeeded"


class _Owner(msgspec.Struct):
    uid: str = ""
    controller: bool = False


class _Metadata(msgspec.Struct, rename="camel"):
    name: str
    namespace: str
    uid: str
    labels: dict[str, str] = {}
    owner_references: list[_Owner] = []
    deletion_timestamp: str | None = None


class _Spec(msgspec.Struct, rename="camel"):
    min_member: Any = 1
    schedule_timeout_seconds: Any = None


class _Status(msgspec.Struct):
    message: Any = ""


class _Object(msgspec.Struct):
    metadata: _Metadata
    spec: _Spec = msgspec.field(default_factory=_Spec)
    status: _Status = msgspec.field(default_factory=_Status)


class _Succeeded(NamedTuple):
    gang: GangName
    uid: PodUid
    owner: str


def _read_group(raw: msgspec.Raw) -> PodGroup:
    found = msgspec.json.decode(raw, type=_Object)
    metadata, min_member, timeout = found.metadata, found.spec.min_member, found.spec.schedule_timeout_seconds
    error = f"the PodGroup {quote(metadata.name)} is being deleted" if metadata.deletion_timestamp else ""
    if type(min_member) is not int or not 0 <= min_member <= LARGEST_GANG:
        min_member, error = (
            LARGEST_GANG,
            f"minMember is {quote(str(min_member))}. Write a number from 1 to {LARGEST_GANG:,}.",
        )
    seconds = timeout if type(timeout) is int and timeout > 0 else None
    name = GangName(metadata.namespace, metadata.name)
    return PodGroup(name, metadata.uid, max(1, min_member), seconds, error, str(found.status.message))


def _read_succeeded(raw: msgspec.Raw) -> _Succeeded:
    found = msgspec.json.decode(raw, type=_Object).metadata
    owner = next((owner.uid for owner in found.owner_references if owner.controller), "")
    return _Succeeded(
        GangName(found.namespace, found.labels.get(names.POD_GROUP, "")), PodUid(found.uid), owner
    )


class PodGroupInformers:
    def __init__(
        self,
        server: ApiServer,
        gangs: Gangs,
        run_update: Callable[..., object],
        on_pod_group: Callable[[GangName], object] = lambda gang: None,
        on_member_succeeded: Callable[[GangName], object] = lambda gang: None,
    ) -> None:
        self._gangs, self._on_pod_group, self._on_member_succeeded = gangs, on_pod_group, on_member_succeeded
        self._groups = Informer(
            server,
            _GROUPS,
            _read_group,
            attrgetter("name"),
            optional=True,
            on_change=self._group,
            run_update=run_update,
        )
        succeeded = Informer(
            server,
            PODS,
            _read_succeeded,
            attrgetter("gang", "uid"),
            field_selector=_SUCCEEDED,
            label_selector=names.POD_GROUP,
            on_change=self._succeeded,
            run_update=run_update,
        )
        self._informers: list[Informer[Any, Any]] = [self._groups, succeeded]

    async def run(self, tasks: TaskRunner) -> None:
        for informer in self._informers:
            informer.start(tasks)
        while True:
            before = self.error
            await asyncio.sleep(1)
            if self.error and self.error != before:
                log.warning("nearfit %s", self.error)

    def read_once(self) -> None:
        for informer in self._informers:
            informer.list_once()

    @property
    def is_loading(self) -> bool:
        """This is False after an error, because only gangs need to wait for PodGroups."""
        return not all(informer.has_synced for informer in self._informers) and not self.error

    @property
    def error(self) -> str:
        return next((f"cannot follow PodGroups: {f.error}" for f in self._informers if f.error), "")

    def _group(self, group: PodGroup, deleted: bool) -> None:
        # The informer makes a new store each time it lists.
        self._gangs.groups = self._groups.items
        self._on_pod_group(group.name)

    def _succeeded(self, pod: _Succeeded, deleted: bool) -> None:
        self._gangs.set_succeeded(pod.gang, pod.uid, None if deleted else pod.owner)
        self._on_member_succeeded(pod.gang)


def write_status(server: ApiServer, order: SetStatus) -> None:
    namespace, name = (in_path(part, "") for part in order.gang)
    path = f"/apis/{API_VERSION}/namespaces/{namespace}/podgroups/{name}"
    server.send("patch podgroups/status", f"{path}/status", {"status": order.status})
