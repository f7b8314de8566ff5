"""The chargeback counters. docs/chargeback.md describes the method."""

from collections.abc import Sequence
from dataclasses import dataclass

from nearfit.exporter.allocations import ContainerRef
from nearfit.exporter.snapshot import ContainerUsage
from nearfit.exporter.usage import GpuUse
from nearfit.host.gpus import MOST_WATTS, Reading
from nearfit.model.pod_names import Names
from nearfit.model.units import PodUid

# A container's counters continue if it returns to the GPU within this time.
_LINGER_SECONDS = 300


@dataclass(slots=True)
class _Counters:
    seen: float
    unnamed_id: str | None
    assigned: float | None = None
    busy: float | None = None
    energy: float | None = None


def _plus(total: float | None, part: float | None) -> float | None:
    return total if part is None else (total or 0) + part


class UsageCounters:
    """The counters of the containers on one GPU."""

    def __init__(self, longest_gap: float) -> None:
        self._longest_gap = longest_gap
        self._counters: dict[ContainerRef, _Counters] = {}
        self._last: Reading | None = None
        self._charged: float | None = None

    def charge(
        self, containers: Sequence[ContainerUsage], use: GpuUse | None, names: Names, now: float
    ) -> None:
        """Adds the use since the last call, and fills in each container's counters."""
        self._take_names(names)
        seconds, joules = self._since_last(use.reading if use else None)
        weights = _energy_weights(containers, use) if use and joules is not None else [None] * len(containers)
        for container, weight in zip(containers, weights, strict=True):
            counters = self._counters.get(key := _key(container.ref))
            if counters is None:
                counters = self._counters[key] = _Counters(now, container.unnamed_id)
            if container.share is not None:
                held = now - counters.seen if counters.seen == self._charged else 0
                counters.assigned = (counters.assigned or 0) + container.share * held
            if container.sampled_busy is not None:
                counters.busy = (counters.busy or 0) + container.sampled_busy * seconds
            if weight is not None and joules is not None:
                counters.energy = (counters.energy or 0) + weight * joules
            counters.seen = now
            # A counter is hidden while its input is unknown, because a constant one would look like idleness.
            if not container.unnamed_id and (
                container.ref.pod or not container.ref.pod_uid or not names.pods
            ):
                container.assigned_seconds = counters.assigned
                if container.sampled_busy is not None:
                    container.busy_seconds, container.energy = counters.busy, counters.energy
        self._charged = now
        if len(self._counters) > len(containers):
            self._counters = {
                ref: counters
                for ref, counters in self._counters.items()
                if counters.seen == now
                or (now - counters.seen < _LINGER_SECONDS and (not ref.pod_uid or ref.pod_uid in names.pods))
            }

    def _take_names(self, names: Names) -> None:
        """Once a container's name is known, moves the use that was counted under its ID to that name."""
        for ref, early in [item for item in self._counters.items() if item[1].unnamed_id]:
            if not (found := names.container(early.unnamed_id, PodUid(ref.pod_uid))):
                continue
            del self._counters[ref]
            named = _key(ContainerRef.of(*found, names))
            counters = self._counters.setdefault(named, _Counters(early.seen, None))
            counters.busy, counters.energy = (
                _plus(counters.busy, early.busy),
                _plus(counters.energy, early.energy),
            )

    def _since_last(self, reading: Reading | None) -> tuple[float, float | None]:
        """Returns the seconds and joules that this reading covers. Nothing is estimated across a gap."""
        last, self._last = self._last, reading
        if reading is None:
            return 0, None
        seconds = reading.taken - last.taken if last else 0
        if seconds > self._longest_gap:
            seconds = 0
        power, energy = reading.values.get("power_watts"), reading.values.get("energy_joules_total")
        before = last.values.get("energy_joules_total") if last and seconds else energy
        # The driver's counter resets when it is reloaded, and one wrong reading causes two impossible steps.
        if energy is not None and before is not None and 0 <= energy - before <= MOST_WATTS * max(1, seconds):
            return seconds, energy - before
        return seconds, None if power is None else power * seconds


def _key(ref: ContainerRef) -> ContainerRef:
    """The key leaves out the pod's name, which may become known later than its UID."""
    return ContainerRef("", "", ref.pod_uid, ref.container) if ref.pod_uid else ref


def _energy_weights(containers: Sequence[ContainerUsage], use: GpuUse) -> list[float | None]:
    """Divides the energy by busy time, or by allocation while the GPU is idle.

    The part that belongs to unknown or unresolved processes is charged to no container.
    """
    known = [container.sampled_busy for container in containers if container.sampled_busy is not None]
    busy = sum(known) + sum(process.busy or 0 for process in use.unresolved) / 100
    if len(known) < len(containers):
        busy = max(busy, use.reading.values.get("utilization_ratio", 1))
    allocated = max(1, sum(container.share or 0 for container in containers))
    return [
        None
        if container.sampled_busy is None
        else container.sampled_busy / busy
        if busy
        else (container.share or 0) / allocated
        for container in containers
    ]
