"""The figures that are kept for each Ray object while it exists, and for each namespace beyond that."""

from collections import Counter
from dataclasses import dataclass, field

from nearfit.ray.objects import RayObject
from nearfit.ray.resources import Resources

MOST_ATTEMPTS = 100
# Only KubeRay's own reasons become label values, so that the number of series is bounded.
_FAILURES = (
    *("SubmissionFailed", "DeadlineExceeded", "PreRunningDeadlineExceeded", "AppFailed"),
    *("JobDeploymentStatusTransitionGracePeriodExceeded", "JobStatusCheckTimeoutExceeded"),
)
RESULTS = (
    ("Complete", ""),
    ("ValidationFailed", "ValidationFailed"),
    *(("Failed", why) for why in _FAILURES),
)
_REASONS = {reason for _, reason in RESULTS}


@dataclass(slots=True)
class Record:
    object: RayObject
    is_counted: bool = True
    """False for a job that finished before the exporter started, until one of its pods is seen."""
    provisioned_in: float | None = None
    attempts: dict[tuple[str, int], float] = field(default_factory=dict)
    """Each attempt's duration, keyed by how it ended and by the number of earlier failures."""
    resources: Resources = field(default_factory=Resources)
    pods_waiting: int = 0
    gpu_seconds: float = 0
    wait_seconds: float = 0

    def update(self, new: RayObject, now: float | None) -> None:
        """`now` is None if the object may have been in this state for an unknown time."""
        self.object = new
        if (status := new.status) is None:
            return
        if (provisioned := status.conditions.get("RayClusterProvisioned")) and provisioned.holds:
            self.provisioned_in = _between(new.created, provisioned.since)
        if status.deployment in ("Complete", "Failed", "Retrying") and status.failures is not None:
            # The count already includes a failure that has just happened.
            key = status.deployment, max(0, status.failures - (status.deployment != "Complete"))
            earlier = self.attempts.get(key, _between(status.started, now))
            if (took := _first(_between(status.started, status.ended), earlier)) is not None:
                self.attempts[key] = took
            if len(self.attempts) > MOST_ATTEMPTS:
                del self.attempts[next(iter(self.attempts))]

    @property
    def result(self) -> tuple[str, str] | None:
        """Returns a finished job's status and reason."""
        if not self.object.is_finished or (status := self.object.status) is None:
            return None
        return status.deployment or "", status.reason if status.reason in _REASONS else "Other"


def _between(start: float | None, end: float | None) -> float | None:
    return end - start if start is not None and end is not None and end >= start else None


def _first(*values: float | None) -> float | None:
    return next((value for value in values if value is not None), None)


@dataclass(slots=True)
class Totals:
    used: float
    """When the namespace last had a Ray object or pod."""
    gpu_seconds: float = 0
    wait_seconds: float = 0
    results: Counter[tuple[str, str]] = field(default_factory=lambda: Counter(dict.fromkeys(RESULTS, 0)))
    """The usual results start at 0, so that `increase` sees the first job with each."""
