"""Tracks the Ray objects and their pods, and the time that each is charged for. It is not thread-safe."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from nearfit.model.units import PodUid
from nearfit.ray.charges import Charge, Charges
from nearfit.ray.objects import Name, OwnerRef, RayObject
from nearfit.ray.records import Record, Totals
from nearfit.ray.resources import GpuNode, RayPod, Resources, held_by

MOST_IDLE_NAMESPACES = 1000

_Span = tuple[float, float]


@dataclass(slots=True)
class TrackedPod:
    pod: RayPod
    counted_to: float = 0
    owner: OwnerRef | None = None
    charges: list[Charge] = field(default_factory=list)


class PodShare(NamedTuple):
    payer: RayObject
    pod: RayPod
    share: float


class UsageSnapshot(NamedTuple):
    """A copy of the tracker's figures, which can be rendered while the tracker changes."""

    records: list[Record]
    pod_shares: list[PodShare]
    totals: dict[str, Totals]


class UsageTracker:
    def __init__(self, started: float) -> None:
        self.records: dict[Name, Record] = {}
        self.pods: dict[PodUid, TrackedPod] = {}
        self.nodes: dict[str, GpuNode] = {}
        self.totals: dict[str, Totals] = {}
        self.counted_to = started

    def set_object(self, found: RayObject, now: float, *, after_sync: bool) -> None:
        """`after_sync` is False in the first list.

        An earlier exporter has counted the results in that list.
        """
        record = self.records.get(found.name)
        if record is None or record.object.uid != found.uid:
            record = self.records[found.name] = Record(found, is_counted=after_sync or not found.is_finished)
            had_ended = not after_sync
        else:
            had_ended = record.object.is_finished
        record.update(found, now if after_sync else None)
        totals = self._totals(found.name.namespace, now)
        if record.result and not had_ended:
            totals.results[record.result] += 1

    def set_pod(self, pod: RayPod) -> None:
        self.pods.setdefault(pod.uid, TrackedPod(pod)).pod = pod

    def _totals(self, namespace: str, now: float) -> Totals:
        totals = self.totals.get(namespace) or self.totals.setdefault(namespace, Totals(now))
        totals.used = now
        return totals

    def count(self, now: float) -> None:
        """Charges the time since the last call. A new pod is charged from its own timestamps."""
        now = max(now, self.counted_to)
        charges, waits, cluster_waits = (
            Charges(self.records),
            dict[Name, list[_Span]](),
            dict[Name, list[_Span]](),
        )
        for name, record in self.records.items():
            record.resources, record.pods_waiting = Resources(), 0
            self._totals(name.namespace, now)
        for tracked in self.pods.values():
            pod, (tracked.charges, tracked.owner) = tracked.pod, charges.of(tracked.pod.parent, tracked.owner)
            held = held_by(pod, node := self.nodes.get(pod.node))
            # A node allocates a slice just before its container starts, and does not record the time.
            is_new_slice = not tracked.counted_to and node and node.shares is not None and pod.requests_slices
            taken = (pod.first_ran if is_new_slice else None) or pod.bound or 0
            began = max(tracked.counted_to, pod.created)
            holds_from = now if held is None else min(max(began, taken), now)
            tracked.counted_to, gpus = now, held.gpus if held else 0
            # Totals start at 0, or else `increase` would count the time before a restart twice.
            self._totals(pod.namespace, now).gpu_seconds += gpus * (now - self._for_totals(holds_from))
            if pod.requests_gpus and pod.parent and began < holds_from:
                cluster_waits.setdefault(pod.parent.name, []).append((self._for_totals(began), holds_from))
            for charge in tracked.charges:
                record, share = charge.record, charge.share
                record.is_counted = True
                record.gpu_seconds += gpus * charge.seconds(holds_from, now)
                if held:
                    record.resources = Resources(
                        *(a + share * b for a, b in zip(record.resources, held, strict=True))
                    )
                record.pods_waiting += bool(share) and pod.requests_gpus and held is None
                if share and pod.requests_gpus and began < holds_from:
                    waits.setdefault(record.object.name, []).append((max(began, charge.since), holds_from))
        for name, spans in waits.items():
            self.records[name].wait_seconds += _covered(spans)
        for name, spans in cluster_waits.items():
            self.totals[name.namespace].wait_seconds += _covered(spans)
        self.counted_to = now
        idle = sorted((totals.used, name) for name, totals in self.totals.items() if totals.used < now)
        for _, namespace in idle[:-MOST_IDLE_NAMESPACES]:
            del self.totals[namespace]

    def snapshot(self) -> UsageSnapshot:
        return UsageSnapshot(
            [replace(record, attempts=record.attempts.copy()) for record in self.records.values()],
            [
                PodShare(charge.record.object, tracked.pod, charge.share)
                for tracked in self.pods.values()
                for charge in tracked.charges
                if charge.share and self.records.get(charge.record.object.name) is charge.record
            ],
            {name: replace(totals, results=totals.results.copy()) for name, totals in self.totals.items()},
        )

    def _for_totals(self, moment: float) -> float:
        return max(moment, self.counted_to)


def _covered(spans: Iterable[_Span]) -> float:
    """Returns the total time that at least one of the spans covers."""
    total = reached = 0.0
    for start, end in sorted(spans):
        total, reached = total + max(0, end - max(start, reached)), max(reached, end)
    return total
