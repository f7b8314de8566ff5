"""PodGroups and their members that have succeeded, kept level with the API server."""

import asyncio
import logging
from collections.abc import Callable
from operator import attrgetter, itemgetter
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
from nearfit.scheduler.framework.gangs import Gangs, Group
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


class _Done(NamedTuple):
    gang: GangName
    uid: PodUid
    owner: str


def _read_group(raw: msgspec.Raw) -> tuple[GangName, Group]:
    found = msgspec.json.decode(raw, type=_Object)
    metadata, least, timeout = found.metadata, found.spec.min_member, found.spec.schedule_timeout_seconds
    trouble = f"the PodGroup {quote(metadata.name)} is being deleted" if metadata.deletion_timestamp else ""
    if type(least) is not int or not 0 <= least <= LARGEST_GANG:
        least, trouble = (
            LARGEST_GANG,
            f"minMember is {quote(str(least))}. Write a number from 1 to {LARGEST_GANG:,}.",
        )
    seconds = timeout if type(timeout) is int and timeout > 0 else None
    group = Group(metadata.uid, max(1, least), seconds, trouble, str(found.status.message))
    return GangName(metadata.namespace, metadata.name), group


def _read_done(raw: msgspec.Raw) -> _Done:
    found = msgspec.json.decode(raw, type=_Object).metadata
    owner = next((owner.uid for owner in found.owner_references if owner.controller), "")
    return _Done(GangName(found.namespace, found.labels.get(names.POD_GROUP, "")), PodUid(found.uid), owner)


class Groups:
    def __init__(
        self,
        server: ApiServer,
        gangs: Gangs,
        hand_over: Callable[..., object],
        on_change: Callable[[GangName], object],
    ) -> None:
        self._server, self._gangs, self._on_change = server, gangs, on_change
        self._informers: list[Informer[Any, Any]] = [
            Informer(
                server,
                _GROUPS,
                _read_group,
                itemgetter(0),
                optional=True,
                on_change=self._group,
                run_update=hand_over,
            ),
            Informer(
                server,
                PODS,
                _read_done,
                attrgetter("gang", "uid"),
                field_selector=_SUCCEEDED,
                label_selector=names.POD_GROUP,
                on_change=self._done,
                run_update=hand_over,
            ),
        ]

    async def run(self, tasks: TaskRunner) -> None:
        for informer in self._informers:
            informer.start(tasks)
        while True:
            before = self.trouble
            await asyncio.sleep(1)
            if self.trouble and self.trouble != before:
                log.warning("nearfit %s", self.trouble)

    def read_once(self) -> None:
        for informer in self._informers:
            informer.list_once()

    @property
    def is_loading(self) -> bool:
        """If they cannot be read, only gangs wait."""
        return not all(informer.has_synced for informer in self._informers) and not self.trouble

    @property
    def trouble(self) -> str:
        return next((f"cannot follow PodGroups: {f.error}" for f in self._informers if f.error), "")

    def _group(self, found: tuple[GangName, Group], deleted: bool) -> None:
        gang, group = found
        before = self._gangs.groups.pop(gang, None)
        if not deleted:
            self._gangs.groups[gang] = group
        if deleted or before is None or before._replace(said=group.said) != group:
            self._on_change(gang)

    def _done(self, pod: _Done, deleted: bool) -> None:
        self._gangs.set_succeeded(pod.gang, pod.uid, None if deleted else pod.owner)
        self._on_change(pod.gang)


def write_status(server: ApiServer, order: SetStatus) -> None:
    namespace, name = (in_path(part, "") for part in order.gang)
    path = f"/apis/{API_VERSION}/namespaces/{namespace}/podgroups/{name}"
    server.send("patch podgroups/status", f"{path}/status", {"status": order.status})
