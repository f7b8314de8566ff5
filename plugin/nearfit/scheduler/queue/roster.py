"""What each unit's state should be, from its pods and its PodGroup alone. So a new process finds the same."""

from nearfit.model import names
from nearfit.model.errors import quote
from nearfit.model.units import PodUid
from nearfit.scheduler.framework.pods import GangName, Pod
from nearfit.scheduler.queue.board import Board
from nearfit.scheduler.queue.effects import End, Unmark
from nearfit.scheduler.queue.units import Key, State, Unit
from nearfit.scheduler.queue.witnesses import left_behind

_END_AGAIN_SECONDS, _MOST_ENDINGS = 5, 4


def review(board: Board, key: Key) -> None:
    if isinstance(key, GangName):
        _review_gang(board, key)
    else:
        _review_pod(board, key)


def _other_gates(pod: Pod) -> list[str]:
    return [gate for gate in pod.gates if gate != names.GATE]


def _review_pod(board: Board, uid: PodUid) -> None:
    pod, unit = board.cluster.pods.get(uid), board.units.get(uid)
    is_late = unit is not None and board.now >= unit.deadline
    if not pod or pod.node or pod.terminating or board.cluster.gangs.holds_back(pod):
        board.drop(uid)
    elif names.GATE not in pod.gates:
        if not unit or unit.state is not State.RESERVED or pod.turned_down or is_late:
            board.drop(uid)
    elif pod.scheduler in board.options.schedulers:
        unit = board.unit(uid)
        if unit.state in (State.RESERVED, State.BINDING) and is_late:
            board.move(unit, State.PENDING)
        unit.waiting = [pod]
        if gates := _other_gates(pod):
            board.move(unit, State.PENDING, "WaitingForGate", f"it also has the gate {quote(gates[0])}")
        else:
            _line_up(board, unit, 1)


def _line_up(board: Board, unit: Unit, count: int) -> None:
    if unit.state in (State.RESERVED, State.BINDING) or (
        unit.state is State.RESTING and board.now < unit.deadline
    ):
        return
    pods = unit.waiting[:count]
    is_same = [(pod.uid, pod.shape) for pod in pods] == [(pod.uid, pod.shape) for pod in unit.pods]
    if not is_same:
        board.stop_keeping(unit)
    unit.pods = pods
    if not is_same or unit.state not in (State.QUEUED, State.DISPATCHED):
        board.move(unit, State.QUEUED)
    elif unit.state is State.QUEUED and unit.gang:
        # It may have new members to choose from.
        board.move(unit, State.QUEUED, unit.reason, unit.message)


def _review_gang(board: Board, gang: GangName) -> None:
    cluster, members = board.cluster, board.cluster.gangs.of(gang)
    board.changed.add(gang)
    marked = [pod for pod in members if pod.node and pod.annotations.get(names.ENDING) == pod.uid]
    if not marked and not any(pod.scheduler in board.options.schedulers for pod in members):
        board.drop(gang)
        return
    unit = board.unit(gang)
    if unit.state is State.BINDING:
        return
    unit.handed_over &= cluster.reservations.keys()
    bound = [pod for pod in members if pod.node or pod.uid in unit.handed_over]
    unbound = [pod for pod in members if not pod.node and pod.uid not in unit.handed_over]
    unit.waiting = sorted(
        (pod for pod in unbound if pod.scheduler in board.options.schedulers and not _other_gates(pod)),
        key=lambda pod: (pod.created, pod.name),
    )
    lacking = cluster.gangs.lacking(gang, unit.handed_over)
    if lacking == 0:
        unit.cut_at = None
    is_overdue = lacking != 0 and _note_cut(board, unit, bound, unbound)
    was_whole, unit.is_whole = unit.is_whole, cluster.gangs.lacking(gang) == 0
    unit.endings = unit.endings if unit.state is State.ENDING else 0
    if marked and unit.endings >= _MOST_ENDINGS and (lacking == 0 or unit.cut_at is not None):
        # Evictions are being refused, and it may yet run whole.
        board.effects += map(Unmark, marked)
        unit.cut_at = None if lacking == 0 else board.now
        board.move(unit, State.PENDING)
    elif marked or is_overdue:
        _end(board, unit, bound, marked)
    elif lacking == 0 or not unbound:
        _check_members(board, unit)
        unit.tries, unit.shunned = 0, {}
        if unit.state is not State.RUNNING:
            cluster.changed.update(pod.node for pod in bound)
        board.move(unit, State.RUNNING)
    else:
        _check_members(board, unit)
        if trouble := _trouble(board, gang, lacking, len(unit.waiting), len(unbound)):
            unit.waiting = unit.waiting or unbound
            board.move(unit, State.PENDING, *trouble)
        else:
            _line_up(board, unit, lacking or 0)
    # Members beyond the minimum go one by one, once it is whole.
    for pod in unbound if was_whole != unit.is_whole else ():
        if names.GATE in pod.gates:
            _review_pod(board, pod.uid)


def _trouble(
    board: Board, gang: GangName, lacking: int | None, ready: int, unbound: int
) -> tuple[str, str] | None:
    group = board.cluster.gangs.groups.get(gang)
    if group is None:
        return (
            "PodGroupMissing",
            f"the PodGroup {quote(gang.name)} does not exist. Create it, or remove the label.",
        )
    if lacking is None:
        return "PodGroupInvalid", group.trouble
    if ready >= lacking:
        return None
    held = f"; {unbound - ready} more have another gate or scheduler" if unbound > ready else ""
    have = group.least - lacking + ready
    return "WaitingForMembers", f"{have} of the {group.least} pods that minMember asks for exist{held}"


def _check_members(board: Board, unit: Unit) -> None:
    """A try ends as soon as one of its pods has gone."""
    assert unit.gang
    members = board.cluster.gangs[unit.gang].pods
    if unit.state in (State.PENDING, State.RUNNING, State.ENDING):
        return
    if gone := [pod for pod in unit.pods if pod.uid not in members and pod.uid not in unit.handed_over]:
        message = f"its member {quote(gone[0].name)} went before the gang had started"
        board.tell(unit, "MemberDeleted", message)
        board.move(unit, State.PENDING, "MemberDeleted", message)


def _note_cut(board: Board, unit: Unit, bound: list[Pod], unbound: list[Pod]) -> bool:
    """Whether it has been partly bound too long. One that was whole and lost a pod is its owner's affair."""
    if not bound and unit.state is not State.RESERVED:
        unit.cut_at = None
    elif unit.cut_at is None and left_behind(bound, unbound):
        unit.cut_at = board.now
        board.timed.add(unit)
    return bool(bound) and unit.cut_at is not None and board.now >= unit.cut_at + 2 * board.timeout(unit)


def _end(board: Board, unit: Unit, bound: list[Pod], marked: list[Pod]) -> None:
    if unit.state is State.ENDING and board.now < unit.deadline:
        return
    unit.endings += 1
    reason = "RolledBack" if unit.cut_at is not None else "GangEnded"
    message = "its bound pods are being evicted, since " + (
        "the rest could not be bound" if unit.cut_at is not None else "it cannot stay whole"
    )
    # Whoever marked it is most likely still at work.
    if not marked or unit.state is State.ENDING:
        board.effects.append(End(bound, marked[:1] or bound[:1], reason, message))
    if not marked and unit.state is not State.ENDING:
        board.tell(unit, reason, message)
    board.move(unit, State.ENDING, reason, message, _END_AGAIN_SECONDS)
