"""A released unit on its way through kube-scheduler. A gang's bind calls are held until all have come."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from nearfit.model.errors import NearfitError, quote
from nearfit.model.units import PodUid
from nearfit.scheduler.framework.cluster import BOUND_SECONDS, RESERVED_SECONDS
from nearfit.scheduler.framework.framework import Attempt, Profile
from nearfit.scheduler.framework.pods import GangName, Pod
from nearfit.scheduler.queue import witnesses
from nearfit.scheduler.queue.board import Board
from nearfit.scheduler.queue.units import State, Unit

_SHORTEST_REST, _LONGEST_REST = 2, 120
# What made kube-scheduler turn a node down may pass.
_SHUN_SECONDS = 15
# Pods that were ended for a gang that then could not start were ended in vain.
_SPARE_SECONDS = 600


class Verdict(NamedTuple):
    node: str = ""
    refusal: str = ""


@dataclass
class Barrier:
    board: Board
    profile: Profile

    def holds_back(self, pod: Pod) -> bool:
        """Whether it goes only with its gang."""
        return pod.scheduler in self.board.options.schedulers and self.board.cluster.gangs.holds_back(pod)

    def filter(self, pod: Pod, offered: Collection[str]) -> Verdict | None:
        """None for a pod that the extender should place by itself."""
        board = self.board
        if pod.gang and self.holds_back(pod):
            unit = board.units.get(pod.gang)
            if unit and unit.state is State.RESERVED and self._is_awaited(unit, pod.uid):
                return self._member(unit, pod, offered)
            return Verdict(refusal=self.reason(pod.gang))
        if (unit := board.units.get(pod.uid)) and unit.state is State.RESERVED:
            unit.handed_over.add(pod.uid)
            board.move(unit, State.BINDING, wait=RESERVED_SECONDS)
            planned = board.cluster.confirm(pod.uid, board.now + RESERVED_SECONDS)
            if planned and planned.node in offered and pod.limits and not pod.has_preferences:
                return Verdict(planned.node)
        return None

    def reason(self, gang: GangName) -> str:
        unit = self.board.units.get(gang)
        return f"it waits for its gang {quote(gang.name)}" + (
            f": {unit.message}" if unit and unit.message else ""
        )

    def _is_awaited(self, unit: Unit, uid: PodUid) -> bool:
        return (
            uid in self.board.cluster.reservations
            and uid not in unit.handed_over
            and any(p.uid == uid for p in unit.pods)
        )

    def _member(self, unit: Unit, pod: Pod, offered: Collection[str]) -> Verdict:
        cluster, expires = self.board.cluster, self.board.now + BOUND_SECONDS
        unit.arrived.discard(pod.uid)
        meant = cluster.reservations[pod.uid].pod.node
        if meant in offered and cluster.confirm(pod.uid, expires):
            return Verdict(meant)
        cluster.release(pod.uid)
        with cluster.seen_by(pod) as table:
            attempt, choice = Attempt(self.profile, pod, table, cluster.mix), None
            if not attempt.status.failed:
                feasible = attempt.filter(
                    table.mask([table.columns[n] for n in offered if n in table.columns])
                )
                beside = table.mask([table.columns[n] for n in self._nodes(unit) if n in table.columns])
                choice = attempt.choice(feasible & beside) or attempt.choice(feasible)
        if choice:
            cluster.reserve(pod, node := table.view(choice.column).node.name, choice.allocation, expires)
            return Verdict(node)
        if meant not in offered:
            unit.shunned.setdefault(pod.shape, set()).add(meant)
        self._fail(unit, "MemberRefused", f"{pod.name} cannot go to {meant} after all, and fits nowhere else")
        return Verdict(refusal=unit.message)

    def _nodes(self, unit: Unit) -> set[str]:
        reservations = self.board.cluster.reservations
        return {reservations[pod.uid].pod.node for pod in unit.pods if pod.uid in reservations}

    def arrive(self, pod: Pod, node: str) -> None:
        """A member's bind call. It is answered by a Bind or a Refuse."""
        board, gang = self.board, pod.gang
        assert gang
        unit = board.units.get(gang)
        is_open = unit is not None and unit.state is State.RESERVED and self._is_awaited(unit, pod.uid)
        if not unit or not is_open or board.cluster.reservations[pod.uid].pod.node != node:
            raise NearfitError(self.reason(gang))
        unit.arrived.add(pod.uid)
        self.go_on(unit)

    def go_on(self, unit: Unit) -> None:
        """For a gang that is reserved: bind it if all have come, and give up if that has taken too long."""
        board = self.board
        ready = {pod.uid for pod in unit.waiting}
        left = [pod for pod in unit.pods if pod.uid in ready]
        if missing := [pod for pod in left if pod.uid not in unit.arrived]:
            if board.now >= unit.deadline:
                late = f"{len(missing)} of its {len(unit.pods)} pods, such as {missing[0].name}"
                self._fail(
                    unit, "GangTimedOut", f"kube-scheduler did not pass {late}, in {board.timeout(unit):g} s"
                )
        elif len(left) < (board.cluster.gangs.lacking(unit.key, unit.handed_over) or 0):  # type: ignore[arg-type]
            self._fail(unit, "GangChanged", "it now needs more pods than have room")
        else:
            self._bind(unit, left)

    def _bind(self, unit: Unit, pods: list[Pod]) -> None:
        board = self.board
        assert unit.gang
        planned = [
            found for pod in pods if (found := board.cluster.confirm(pod.uid, board.now + BOUND_SECONDS))
        ]
        if len(planned) < len(pods):
            self._fail(unit, "PlanStale", "a node gave some of its room to another pod")
            return
        unit.cut_at = board.now if unit.cut_at is None else unit.cut_at
        unit.arrived -= {pod.uid for pod in pods}
        board.move(unit, State.BINDING, "Binding", "it is being bound", unit.deadline - board.now)
        board.effects.append(witnesses.binding(unit.gang, planned))

    def bound(self, gang: GangName, written: Collection[PodUid], error: str) -> None:
        """After an error the rest keep their room, and kube-scheduler brings them again."""
        board = self.board
        if (unit := board.units.get(gang)) and unit.state is State.BINDING:
            unit.handed_over.update(written)
            if error:
                board.move(
                    unit,
                    State.RESERVED,
                    "BindFailed",
                    f"not all were bound: {error}",
                    unit.deadline - board.now,
                )
            else:
                unit.cut_at = None
                board.move(unit, State.RUNNING)
                board.tell(
                    unit, "GangScheduled", f"its {len(unit.pods)} pods were bound together", warning=False
                )
            board.dirty[gang] = None

    def _fail(self, unit: Unit, reason: str, cause: str) -> None:
        rest = _SHORTEST_REST * 2 ** min(unit.tries, 10) if unit.cut_at is None else 0
        unit.tries += 1
        unit.shunned_until = self.board.now + min(rest, _LONGEST_REST) + _SHUN_SECONDS
        if unit.preempted >= unit.may_preempt_at:
            unit.may_preempt_at = self.board.now + _SPARE_SECONDS * 2 ** min(unit.tries - 1, 6)
        self.board.counts.failures[reason] += 1
        message = f"{cause}. Its room was freed, and it will be tried again"
        self.board.move(unit, State.RESTING, reason, message, min(rest, _LONGEST_REST))
        self.board.tell(unit, reason, message)
