"""When errors make a GPU unhealthy, and when it is healthy again. docs/health.md states the rules."""

from dataclasses import dataclass, field
from typing import NamedTuple

from nearfit.model.xids import describe_hold

_LONGEST_HOLD = 64
"""The longest that one error keeps a GPU unhealthy, counted in quiet periods."""
_REMEDIES = {
    2: "a reboot",
    3: "its peer-to-peer work to stop",
    5: "its IMEX domain's recovery",
    7: "a reboot",
}


class HealthSignals(NamedTuple):
    """What one reading says about a GPU's health. None means unknown."""

    uncorrected_errors: float | None = None
    remap_failed: float | None = None
    recovery_action: float | None = None
    """What the driver says must be done; 0 is nothing."""


@dataclass(slots=True)
class Health:
    """The health of one GPU. Times are seconds on any one clock."""

    quiet: float
    _signals: HealthSignals = field(default_factory=HealthSignals)
    incident: str = ""
    """The error whose quiet period has not yet passed."""
    held_for: frozenset[int] = frozenset()
    """Xids that call for a reset. Time does not end these."""
    _inherited: str = ""
    _hold: float = 0
    _until: float = float("-inf")
    lost: bool = False

    def resume(self, fault: str, incident: str, now: float) -> None:
        """Takes over what an earlier process knew, because the driver does not repeat an Xid."""
        self._inherited = fault
        if incident:
            self._raise(incident, now)

    def on_xid(self, code: int, now: float) -> None:
        self._raise(f"it raised Xid {code}", now)

    def on_loss(self) -> None:
        self.lost = True

    def on_reading(self, signals: HealthSignals, taken: float) -> None:
        before, errors = self._signals.uncorrected_errors, signals.uncorrected_errors
        self._inherited = ""
        counted = before is not None and errors is not None
        # Only a reset brings a GPU back from being lost, or lowers its count.
        if self.lost or taken >= self._until or (counted and (errors or 0) < (before or 0)):
            self.incident, self.lost = "", False
        if counted and (errors or 0) > (before or 0):
            self._raise("it had an uncorrectable memory error", taken)
        # A query that fails keeps the last known value, so that it cannot clear a fault.
        self._signals = HealthSignals(
            *(old if new is None else new for old, new in zip(self._signals, signals, strict=True))
        )

    def _raise(self, incident: str, now: float) -> None:
        if not self.incident:
            # The hold doubles on a relapse. Otherwise a broken GPU would fail one job in each quiet period.
            relapse = now - self._until < _LONGEST_HOLD * self.quiet
            self._hold = min(2 * self._hold, _LONGEST_HOLD * self.quiet) if relapse else self.quiet
            self.incident = incident
        self._until = now + self._hold

    @property
    def fault(self) -> str:
        errors, remap_failed, action = self._signals
        if remap_failed:
            return "a faulty row of its memory could not be remapped, so it needs replacing"
        if action:
            return f"the driver asks for {_REMEDIES.get(int(action), 'its reset')}"
        if errors and action is None:
            return "it has uncorrectable memory errors, and needs a reset"
        if self.held_for:
            return describe_hold(self.held_for)
        return self._inherited or self.incident
