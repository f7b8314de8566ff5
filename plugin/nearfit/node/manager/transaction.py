"""Changes to the node's state that reach the checkpoint together, in one write, or not at all."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from nearfit.model.allocation import Allocation, Source
from nearfit.model.request import PodRequest
from nearfit.model.state import NodeState
from nearfit.model.units import GpuUuid, PodUid
from nearfit.placement.fit import Refusal, check_room, place


class Transaction:
    def __init__(self, state: NodeState, boot_id: str = "") -> None:
        self.state = state
        """With the changes so far. Only the manager assigns to it."""
        self._boot_id = boot_id

    def allocate(
        self,
        request: PodRequest,
        take: Callable[[Collection[GpuUuid]], Mapping[GpuUuid, None]] = lambda uuids: {},
    ) -> Allocation | Refusal:
        """Chooses by the fit rule.

        `take` gets the chosen GPUs, and returns any that another thread has promised during the search.
        The search then starts again without those.
        """
        is_new = request.pod not in self.state.of(request.source)
        outcome = place(self.state, request)
        while is_new and isinstance(outcome, Allocation) and (lost := take(outcome.loads)):
            self.set_promised({**self.state.promised, **lost})
            outcome = place(self.state, request)
        if isinstance(outcome, Allocation):
            self.restore(outcome := replace(outcome, boot_id=self._boot_id))
        return outcome

    def adopt(self, allocation: Allocation) -> Allocation | Refusal:
        """Records a choice that was made elsewhere, unless the node has no room for it."""
        if refusal := check_room(self.state, allocation):
            return refusal
        self.restore(allocation)
        return allocation

    def restore(self, allocation: Allocation) -> None:
        """Records what a container may be using already, whether or not it fits."""
        if self.state.of(allocation.source).get(allocation.pod) != allocation:
            self.state = self.state.with_allocation(allocation)

    def release(self, source: Source, pods: Collection[PodUid]) -> None:
        if pods:
            self.state = self.state.without(pods, source)

    def wait(self, pod: PodUid, reason: str) -> None:
        self.state = self.state.with_waiter(pod, reason)

    def set_unaccounted(self, pods: frozenset[PodUid]) -> None:
        if pods != self.state.unaccounted:
            self.state = replace(self.state, unaccounted=pods)

    def set_held_back(self, reasons: Mapping[PodUid, str]) -> None:
        if reasons != self.state.held_back:
            self.state = replace(self.state, held_back=reasons)

    def set_promised(self, gpus: Mapping[GpuUuid, PodUid | None]) -> None:
        if gpus != self.state.promised:
            self.state = replace(self.state, promised=gpus)

    def set_whole_contested(self, contested: bool) -> None:
        if contested != self.state.whole_contested:
            self.state = replace(self.state, whole_contested=contested)

    def set_imported(self, digest: str) -> None:
        self.state = replace(self.state, imported=digest)
