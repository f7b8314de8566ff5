"""The one fit rule: whether a pod fits a node, and where."""

from dataclasses import dataclass, replace

from nearfit.model.request import Demand
from nearfit.model.state import Books, PodGrant
from nearfit.placement.search import Finding, find_grant
from nearfit.placement.shortfall import shortfall


@dataclass(frozen=True, slots=True)
class Refusal:
    reason: str
    forever: bool = False
    """It would not fit even if the node were empty and every GPU well."""

    def explain(self) -> str:
        if self.forever:
            return f"can never fit on this node: {self.reason}. Change the pod, or run it on another node."
        return f"waiting for room: {self.reason}."


def place(books: Books, demand: Demand) -> PodGrant | Refusal:
    """All of the pod or nothing. A pod that has a grant gets the same one again."""
    if demand.pod in books.pods:
        return books.pods[demand.pod]
    if books.unaccounted:
        return Refusal(
            f"every record of what pod {min(books.unaccounted)} holds was lost, so nothing is known to be "
            "free until it ends or restarts"
        )
    if nodes := books.qrm_nodes(demand.pod):
        # What it holds through QRM is its own to use.
        books = replace(books, qrm={pod: entries for pod, entries in books.qrm.items() if pod != demand.pod})
        demand = replace(demand, fixed_nodes=nodes, fixed_by="QRM")
    if demand.wishes.plan:
        if grant := find_grant(books, demand).grant:
            return grant
        demand = replace(demand, wishes=replace(demand.wishes, plan=None))
    if grant := find_grant(books, demand).grant:
        return grant
    if demand.slices and not books.machine.complete:
        return Refusal(f"{shortfall(books, demand)}; NVML has not described every GPU")
    empty = Books(books.machine.at_its_best())
    if find_grant(empty, demand) == Finding(None, gave_up=False):
        return Refusal(shortfall(empty, demand), forever=True)
    return Refusal(shortfall(books, demand))
