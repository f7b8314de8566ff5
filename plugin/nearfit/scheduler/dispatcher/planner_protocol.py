"""The annotations that the dispatcher and a planner exchange on a workload's first pod.

A malformed annotation is ignored.
"""

from collections.abc import Iterable

import msgspec

from nearfit.model import names
from nearfit.model.plan import read_plan, write_plan
from nearfit.model.units import PodUid
from nearfit.scheduler.framework.pods import Pod
from nearfit.scheduler.queue.assignment import Assignment, Proposal
from nearfit.scheduler.queue.effects import RequestPlan


class Ticket(msgspec.Struct):
    id: str
    planner: str
    pods: list[PodUid]


class _Answer(msgspec.Struct):
    id: str
    spots: dict[PodUid, tuple[str, str]]
    """Each pod's node and plan, by the pod's UID. This is empty if the workload does not fit."""


def write_ticket(order: RequestPlan) -> dict[str, str | None]:
    ticket = Ticket(order.ticket, order.planner, [pod.uid for pod in order.pods])
    return {names.TICKET: msgspec.json.encode(ticket).decode(), names.PROPOSAL: None}


def read_ticket(pod: Pod) -> Ticket | None:
    try:
        return msgspec.json.decode(pod.annotations[names.TICKET], type=Ticket)
    except (KeyError, msgspec.DecodeError, RecursionError):
        return None


def write_answer(ticket: str, assignments: Iterable[Assignment]) -> dict[str, str]:
    places = {
        pod.uid: (node, write_plan(allocation) if allocation else "") for pod, node, allocation in assignments
    }
    return {names.PROPOSAL: msgspec.json.encode(_Answer(ticket, places)).decode()}


def read_answer(pod: Pod) -> tuple[str, Proposal] | None:
    try:
        found = msgspec.json.decode(pod.annotations[names.PROPOSAL], type=_Answer)
    except (KeyError, msgspec.DecodeError, RecursionError):
        return None
    return found.id, {uid: (node, read_plan(plan)) for uid, (node, plan) in found.spots.items()}
