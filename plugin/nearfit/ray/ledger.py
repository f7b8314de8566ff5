"""The Ray objects and their pods, and the time that each has been charged for. Not safe for threads."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from nearfit.model.units import PodUid
from nearfit.ray.charges import Charge, Charges
from nearfit.ray.holdings import GpuNode, Holding, RayPod, holding
from nearfit.ray.objects import Link, Name, RayObject
from nearfit.ray.records import Record, Totals

MOST_IDLE_NAMESPACES = 1000

_Span = tuple[float, float]


@dataclass(slots=True)
class Seen:
    pod: RayPod
    counted_to: float = 0
    owner: Link | None = None
    charges: list[Charge] = field(default_factory=list)


class UsageTracker:
    def __init__(self, started: float) -> None:
        self.records: dict[Name, Record] = {}
        self.pods: dict[PodUid, Seen] = {}
        self.nodes: dict[str, GpuNode] = {}
        self.totals: dict[str, Totals] = {}
        self.counted_to = started

    def set_object(self, found: RayObject, now: float, *, is_news: bool) -> None:
        """What was there at our start is no news: an earlier process has counted how it ended."""
        record = self.records.get(found.name)
        if record is None or record.object.uid != found.uid:
            record = self.records[found.name] = Record(found, is_counted=is_news or not found.is_finished)
            had_ended = not is_news
        else:
            had_ended = record.object.is_finished
        record.update(found, now if is_news else None)
        totals = self._totals(found.name.namespace, now)
        if record.result and not had_ended:
            totals.results[record.result] += 1

    def set_pod(self, pod: RayPod) -> None:
        self.pods.setdefault(pod.uid, Seen(pod)).pod = pod

    def _totals(self, namespace: str, now: float) -> Totals:
        totals = self.totals.get(namespace) or self.totals.setdefault(namespace, Totals(now))
        totals.used = now
        return totals

    def count(self, now: float) -> None:
        """Charges the time since the last call, and for a pod that is new, since its own timestamps."""
        now = max(now, self.counted_to)
        charges, waits, cluster_waits = (
            Charges(self.records),
            dict[Name, list[_Span]](),
            dict[Name, list[_Span]](),
        )
        for name, record in self.records.items():
            record.holding, record.pods_waiting = Holding(), 0
            self._totals(name.namespace, now)
        for seen in self.pods.values():
            pod, (seen.charges, seen.owner) = seen.pod, charges.of(seen.pod.parent, seen.owner)
            held = holding(pod, node := self.nodes.get(pod.node))
            # A node grants a slice just before its container starts, and keeps no time for that.
            was_granted = not seen.counted_to and node and node.shares is not None and pod.gpu_gib
            taken = (pod.first_ran if was_granted else None) or pod.bound or 0
            began = max(seen.counted_to, pod.created)
            holds_from = now if held is None else min(max(began, taken), now)
            seen.counted_to, gpus = now, held.gpus if held else 0
            # Totals start at 0, or `increase` would count again what came before a restart.
            self._totals(pod.namespace, now).gpu_seconds += gpus * (now - self._for_totals(holds_from))
            if pod.asks_for_gpus and pod.parent and began < holds_from:
                cluster_waits.setdefault(pod.parent.name, []).append((self._for_totals(began), holds_from))
            for charge in seen.charges:
                record, share = charge.record, charge.share
                record.is_counted = True
                record.gpu_seconds += gpus * charge.seconds(holds_from, now)
                if held:
                    record.holding = Holding(
                        *(a + share * b for a, b in zip(record.holding, held, strict=True))
                    )
                record.pods_waiting += bool(share) and pod.asks_for_gpus and held is None
                if share and pod.asks_for_gpus and began < holds_from:
                    waits.setdefault(record.object.name, []).append((max(began, charge.since), holds_from))
        for name, spans in waits.items():
            self.records[name].wait_seconds += _covered(spans)
        for name, spans in cluster_waits.items():
            self.totals[name.namespace].wait_seconds += _covered(spans)
        self.counted_to = now
        idle = sorted((totals.used, name) for name, totals in self.totals.items() if totals.used < now)
        for _, namespace in idle[:-MOST_IDLE_NAMESPACES]:
            del self.totals[namespace]

    def _for_totals(self, moment: float) -> float:
        return max(moment, self.counted_to)


def _covered(spans: Iterable[_Span]) -> float:
    """The time that lies in at least one."""
    total = reached = 0.0
    for start, end in sorted(spans):
        total, reached = total + max(0, end - max(start, reached)), max(reached, end)
    return total
