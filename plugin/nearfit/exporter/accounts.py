"""The chargeback counters. docs/chargeback.md states the method."""

from collections.abc import Sequence
from dataclasses import dataclass

from nearfit.exporter.bookings import ContainerRef
from nearfit.exporter.snapshot import Row
from nearfit.exporter.usage import GpuUse
from nearfit.host.gpus import MOST_WATTS, Reading
from nearfit.model.pod_names import Names
from nearfit.model.units import PodUid

# A container's counters go on from where they were if it is back on the GPU within this time.
_LINGER_SECONDS = 300


@dataclass(slots=True)
class _Account:
    seen: float
    unnamed_id: str | None
    assigned: float | None = None
    busy: float | None = None
    energy: float | None = None


def _plus(total: float | None, part: float | None) -> float | None:
    return total if part is None else (total or 0) + part


class UsageCounters:
    """One GPU's."""

    def __init__(self, longest_gap: float) -> None:
        self._longest_gap = longest_gap
        self._accounts: dict[ContainerRef, _Account] = {}
        self._last: Reading | None = None
        self._charged: float | None = None

    def charge(self, rows: Sequence[Row], use: GpuUse | None, names: Names, now: float) -> None:
        """Adds what has happened since the last call, and fills in the rows' counters."""
        self._take_names(names)
        seconds, joules = self._since_last(use.reading if use else None)
        weights = _energy_weights(rows, use) if use and joules is not None else [None] * len(rows)
        for row, weight in zip(rows, weights, strict=True):
            account = self._accounts.get(key := _key(row.who))
            if account is None:
                account = self._accounts[key] = _Account(now, row.unnamed_id)
            if row.share is not None:
                held = now - account.seen if account.seen == self._charged else 0
                account.assigned = (account.assigned or 0) + row.share * held
            if row.sampled_busy is not None:
                account.busy = (account.busy or 0) + row.sampled_busy * seconds
            if weight is not None and joules is not None:
                account.energy = (account.energy or 0) + weight * joules
            account.seen = now
            # A counter that stood still while its input was unknown would read as idleness.
            if not row.unnamed_id and (row.who.pod or not row.who.pod_uid or not names.pods):
                row.assigned_seconds = account.assigned
                if row.sampled_busy is not None:
                    row.busy_seconds, row.energy = account.busy, account.energy
        self._charged = now
        if len(self._accounts) > len(rows):
            self._accounts = {
                who: account
                for who, account in self._accounts.items()
                if account.seen == now
                or (now - account.seen < _LINGER_SECONDS and (not who.pod_uid or who.pod_uid in names.pods))
            }

    def _take_names(self, names: Names) -> None:
        """What a container used under its ID goes to its name."""
        for who, early in [item for item in self._accounts.items() if item[1].unnamed_id]:
            if not (found := names.container(early.unnamed_id, PodUid(who.pod_uid))):
                continue
            del self._accounts[who]
            named = _key(ContainerRef.of(*found, names))
            account = self._accounts.setdefault(named, _Account(early.seen, None))
            account.busy, account.energy = (
                _plus(account.busy, early.busy),
                _plus(account.energy, early.energy),
            )

    def _since_last(self, reading: Reading | None) -> tuple[float, float | None]:
        """The seconds and joules that this reading stands for. Nothing is guessed across a gap."""
        last, self._last = self._last, reading
        if reading is None:
            return 0, None
        seconds = reading.taken - last.taken if last else 0
        if seconds > self._longest_gap:
            seconds = 0
        power, energy = reading.values.get("power_watts"), reading.values.get("energy_joules_total")
        before = last.values.get("energy_joules_total") if last and seconds else energy
        # The driver's counter starts again when it is reloaded, and one wrong reading makes two wild steps.
        if energy is not None and before is not None and 0 <= energy - before <= MOST_WATTS * max(1, seconds):
            return seconds, energy - before
        return seconds, None if power is None else power * seconds


def _key(who: ContainerRef) -> ContainerRef:
    """A pod's name may be learnt later than its UID."""
    return ContainerRef("", "", who.pod_uid, who.container) if who.pod_uid else who


def _energy_weights(rows: Sequence[Row], use: GpuUse) -> list[float | None]:
    """By busy time, or while the GPU is idle by booking. What is unknown or unresolved is nobody's."""
    known = [row.sampled_busy for row in rows if row.sampled_busy is not None]
    busy = sum(known) + sum(process.busy or 0 for process in use.unresolved) / 100
    if len(known) < len(rows):
        busy = max(busy, use.reading.values.get("utilization_ratio", 1))
    booked = max(1, sum(row.share or 0 for row in rows))
    return [
        None if row.sampled_busy is None else row.sampled_busy / busy if busy else (row.share or 0) / booked
        for row in rows
    ]
