"""Reports why workloads wait, in events and in each PodGroup's status.

A reason is reported once it has lasted a second, and is not repeated each time that a number in it changes.
"""

from dataclasses import dataclass, field

from nearfit.scheduler.framework.pods import GangName
from nearfit.scheduler.queue.effects import SetStatus
from nearfit.scheduler.queue.manager import QueueManager
from nearfit.scheduler.queue.workload import Key, State

_AGAIN_SECONDS = 600
# Any pod that starts or ends can change the numbers in every waiting gang's message.
_REWRITE_SECONDS = 10
_WAIT_REASONS = ("WaitingForMembers", "WaitingForGate", "WaitingForRoom", "Preempting")
_ERROR_REASONS = ("PodGroupMissing", "PodGroupInvalid", "BadRequest", "CanNeverFit")


@dataclass
class StatusUpdater:
    manager: QueueManager
    _due: set[Key] = field(default_factory=set)
    _recorded: dict[Key, tuple[str, str, float]] = field(default_factory=dict)
    _written: dict[GangName, tuple[str, dict[str, str | int], float] | None] = field(default_factory=dict)
    _updated_at: float = 0

    def update(self) -> None:
        """Acts once a second, on the workloads that had changed by the time before."""
        if self.manager.now - self._updated_at < 1:
            return
        self._updated_at = self.manager.now
        due, self._due = self._due, self.manager.take_status_changes()
        for key in due:
            self._post(key)
            if isinstance(key, GangName):
                self._write(key)

    def retry(self, gang: GangName) -> None:
        self._written[gang] = None
        self.manager.mark_status_changed(gang)

    def _post(self, key: Key) -> None:
        manager = self.manager
        if (workload := manager.workloads.get(key)) is None or workload.state is State.RUNNING:
            self._recorded.pop(key, None)
        elif workload.reason in _WAIT_REASONS or workload.reason in _ERROR_REASONS:
            reason, message, at = self._recorded.get(key, ("", "", 0))
            if reason != workload.reason or (
                message != workload.message and manager.now - at >= _AGAIN_SECONDS
            ):
                self._recorded[key] = workload.reason, workload.message, manager.now
                manager.record_event(
                    workload, workload.reason, workload.message, warning=workload.reason in _ERROR_REASONS
                )

    def _write(self, gang: GangName) -> None:
        manager, gangs = self.manager, self.manager.cache.gangs
        workload, group = manager.workloads.get(gang), gangs.groups.get(gang)
        if group is None:
            self._written.pop(gang, None)
        if group is None or (workload is None and gang not in self._written):
            return
        running, done = sum(pod.running for pod in gangs.of(gang)), len(gangs[gang].succeeded)
        if workload is None:
            phase = "Finished" if done >= group.min_member else "Pending"
        elif workload.state is not State.RUNNING:
            phase = "Scheduling" if workload.state in (State.RESERVED, State.BINDING) else "Pending"
        elif running + done >= group.min_member:
            phase = "Running"
        else:
            phase = "Pending" if gangs.missing_members(gang) else "Scheduling"
        summary = {
            "reason": workload.reason if workload else "",
            "message": workload.message if workload else "",
        }
        status: dict[str, str | int] = {"phase": phase, "running": running, "succeeded": done, **summary}
        uid, before, at = self._written.get(gang) or ("", {}, 0)
        if (
            uid != group.uid
            or {**before, "message": ""} != {**status, "message": ""}
            or (before != status and manager.now - at >= _REWRITE_SECONDS)
        ):
            self._written[gang] = group.uid, status, manager.now
            manager.emit(SetStatus(gang, status))
        elif before != status:
            manager.mark_status_changed(gang)
