"""A DaemonSet, cut down to what says whether its rollout may go on."""

import math
import re

import msgspec

from nearfit.kube.client import ApiServer
from nearfit.kube.informer import Informer

MAX_UNAVAILABLE = "nearfit.io/max-unavailable"
_NUMBER_OR_PERCENTAGE = re.compile(r"([1-9][0-9]{0,8})(%?)")


class _Metadata(msgspec.Struct):
    annotations: dict[str, str] = {}


class _Status(msgspec.Struct, rename="camel"):
    desired_number_scheduled: int = 0
    number_ready: int = 0


class DaemonSet(msgspec.Struct):
    metadata: _Metadata
    status: _Status = msgspec.field(default_factory=_Status)

    @property
    def unready(self) -> int:
        """The controller judges a node by its oldest pod, so a pod on standby does not count."""
        return self.status.desired_number_scheduled - self.status.number_ready

    @property
    def max_unavailable(self) -> int:
        """As in Kubernetes, the default is 1, and a percentage is rounded up."""
        found = _NUMBER_OR_PERCENTAGE.fullmatch(self.metadata.annotations.get(MAX_UNAVAILABLE, ""))
        if not found:
            return 1
        number, nodes = int(found[1]), self.status.desired_number_scheduled
        return max(1, math.ceil(number * nodes / 100)) if found[2] else number


def daemon_set_informer(server: ApiServer, namespace: str, name: str) -> Informer[str, DaemonSet]:
    return Informer(
        server,
        f"/apis/apps/v1/namespaces/{namespace}/daemonsets",
        lambda raw: msgspec.json.decode(raw, type=DaemonSet),
        lambda _: name,
        field_selector=f"metadata.name={name}",
    )
