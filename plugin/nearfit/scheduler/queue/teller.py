"""Events and PodGroups' status. A reason is told once it has lasted, and not again for every new number."""

from dataclasses import dataclass, field

from nearfit.scheduler.framework.pods import GangName
from nearfit.scheduler.queue.board import Board
from nearfit.scheduler.queue.effects import SetStatus
from nearfit.scheduler.queue.units import Key, State

_AGAIN_SECONDS = 600
# Any pod's coming or going can change the figures in every waiting gang's message.
_REWRITE_SECONDS = 10
_LASTING = ("WaitingForMembers", "WaitingForGate", "WaitingForRoom", "Preempting")
_FAULTS = ("PodGroupMissing", "PodGroupInvalid", "BadRequest", "CanNeverFit")


@dataclass
class Teller:
    board: Board
    _due: set[Key] = field(default_factory=set)
    _told: dict[Key, tuple[str, str, float]] = field(default_factory=dict)
    _written: dict[GangName, tuple[str, dict[str, str | int], float] | None] = field(default_factory=dict)

    def tell(self) -> None:
        """Once a second. It tells of what had changed by the call before."""
        due, self._due, self.board.changed = self._due, self.board.changed, set()
        for key in due:
            self._post(key)
            if isinstance(key, GangName):
                self._write(key)

    def retry(self, gang: GangName) -> None:
        self._written[gang] = None
        self.board.changed.add(gang)

    def _post(self, key: Key) -> None:
        board = self.board
        if (unit := board.units.get(key)) is None or unit.state is State.RUNNING:
            self._told.pop(key, None)
        elif unit.reason in _LASTING or unit.reason in _FAULTS:
            reason, message, at = self._told.get(key, ("", "", 0))
            if reason != unit.reason or (message != unit.message and board.now - at >= _AGAIN_SECONDS):
                self._told[key] = unit.reason, unit.message, board.now
                board.tell(unit, unit.reason, unit.message, warning=unit.reason in _FAULTS)

    def _write(self, gang: GangName) -> None:
        board, gangs = self.board, self.board.cluster.gangs
        unit, group = board.units.get(gang), gangs.groups.get(gang)
        if group is None:
            self._written.pop(gang, None)
        if group is None or (unit is None and gang not in self._written):
            return
        running, done = sum(pod.running for pod in gangs.of(gang)), len(gangs[gang].succeeded)
        if unit is None:
            phase = "Finished" if done >= group.least else "Pending"
        elif unit.state is State.RUNNING:
            phase = (
                "Running"
                if running + done >= group.least
                else "Scheduling"
                if not gangs.lacking(gang)
                else "Pending"
            )
        else:
            phase = "Scheduling" if unit.state in (State.RESERVED, State.BINDING) else "Pending"
        said = {"reason": unit.reason if unit else "", "message": unit.message if unit else ""}
        status: dict[str, str | int] = {"phase": phase, "running": running, "succeeded": done, **said}
        uid, before, at = self._written.get(gang) or ("", {}, 0)
        if (
            uid != group.uid
            or {**before, "message": ""} != {**status, "message": ""}
            or (before != status and board.now - at >= _REWRITE_SECONDS)
        ):
            self._written[gang] = group.uid, status, board.now
            board.effects.append(SetStatus(gang, status))
        elif before != status:
            board.changed.add(gang)
