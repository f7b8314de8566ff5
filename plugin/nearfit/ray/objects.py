"""Decodes KubeRay's objects. A malformed field of a status affects only the series that need it."""

from datetime import UTC, datetime
from typing import Any, NamedTuple

import msgspec

CLUSTER, JOB, SERVICE = KINDS = "RayCluster", "RayJob", "RayService"
CLUSTER_LABEL = "ray.io/cluster"
ORIGIN_KIND, ORIGIN_NAME = "ray.io/originated-from-crd", "ray.io/originated-from-cr-name"
_LONGEST = 253


class Name(NamedTuple):
    namespace: str
    kind: str
    name: str


class OwnerRef(NamedTuple):
    name: Name
    uid: str = ""
    """If the UID is empty, any object with this name matches."""


class Condition(NamedTuple):
    holds: bool
    since: float | None


class Status(NamedTuple):
    conditions: dict[str, Condition]
    deployment: str | None
    reason: str
    started: float | None
    ended: float | None
    failures: int | None
    clusters: tuple[str, ...]
    """The RayClusters that the status names."""


class RayObject(NamedTuple):
    name: Name
    uid: str
    created: float | None
    origin_kind: str | None
    origin: OwnerRef | None
    """The RayJob or RayService that created this object."""
    borrows: str | None
    """The cluster that a job's clusterSelector names. It is None if the job has no selector."""
    status: Status | None
    """None if the status cannot be decoded."""

    @property
    def is_finished(self) -> bool:
        return self.status is not None and self.status.deployment in (
            "Complete",
            "Failed",
            "ValidationFailed",
        )


class _Owner(msgspec.Struct):
    kind: str = ""
    name: str = ""
    uid: str = ""


class Metadata(msgspec.Struct, rename="camel"):
    name: str
    namespace: str = ""
    uid: str = ""
    labels: dict[str, str] = {}
    owner_references: list[_Owner] = []
    creation_timestamp: str | None = None

    def owner_ref(self, kind: str | None, name: str | None) -> OwnerRef | None:
        if not kind or not name:
            return None
        uid = next((o.uid for o in self.owner_references if (o.kind, o.name) == (kind, name)), "")
        return OwnerRef(Name(self.namespace, kind, name), uid)

    @property
    def origin(self) -> OwnerRef | None:
        kind = self.labels.get(ORIGIN_KIND)
        return self.owner_ref(kind if kind in (JOB, SERVICE) else None, self.labels.get(ORIGIN_NAME))


class _Spec(msgspec.Struct, rename="camel"):
    cluster_selector: dict[str, str] | None = None


class _Object(msgspec.Struct):
    metadata: Metadata
    spec: msgspec.Raw = msgspec.Raw(b"{}")
    status: msgspec.Raw = msgspec.Raw(b"{}")


def read_object(kind: str, raw: msgspec.Raw) -> RayObject:
    found = msgspec.json.decode(raw, type=_Object)
    metadata, spec = found.metadata, _or_none(found.spec, _Spec)
    status = _or_none(found.status if bytes(found.status) != b"null" else msgspec.Raw(b"{}"), dict)
    return RayObject(
        Name(metadata.namespace, kind, metadata.name),
        metadata.uid,
        seconds(metadata.creation_timestamp),
        metadata.labels.get(ORIGIN_KIND),
        metadata.origin,
        spec.cluster_selector.get(CLUSTER_LABEL, "") if spec and spec.cluster_selector else None,
        None if status is None else _status(status),
    )


def _or_none(raw: msgspec.Raw, kind: type) -> Any:
    try:
        return msgspec.json.decode(raw, type=kind)
    except (msgspec.DecodeError, RecursionError):
        return None


def _status(found: dict[str, Any]) -> Status:
    listed = found.get("conditions")
    conditions = {
        entry["type"]: Condition(entry.get("status") == "True", seconds(entry.get("lastTransitionTime")))
        for entry in (listed if isinstance(listed, list) else ())
        if isinstance(entry, dict)
        and entry.get("type") in ("RayClusterProvisioned", "Ready", "UpgradeInProgress")
    }
    parts = (found, found.get("activeServiceStatus"), found.get("pendingServiceStatus"))
    clusters = (_text(part.get("rayClusterName")) for part in parts if isinstance(part, dict))
    failures = found.get("failed") or 0
    return Status(
        conditions,
        _text(found.get("jobDeploymentStatus")),
        _text(found.get("reason")) or "",
        seconds(found.get("startTime")),
        seconds(found.get("endTime")),
        failures if type(failures) is int and failures >= 0 else None,
        tuple(filter(None, clusters)),
    )


def _text(value: object) -> str | None:
    return "" if value is None else value if isinstance(value, str) and len(value) <= _LONGEST else None


def seconds(stamp: object) -> float | None:
    try:
        moment = datetime.fromisoformat(stamp) if isinstance(stamp, str) else None
        found = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() if moment else 0
    except (ValueError, OverflowError):
        return None
    # Go writes the year 1 for a time that was never set.
    return found if found > 0 else None
