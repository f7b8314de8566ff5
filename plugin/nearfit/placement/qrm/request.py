"""A request from QRM's caller, validated."""

from dataclasses import dataclass

from nearfit.model.errors import NearfitError, quote
from nearfit.model.qrm import Entry, Level, Role, holder
from nearfit.model.state import NodeState
from nearfit.model.units import NumaId, PodUid, join_ids
from nearfit.placement.qrm.sets import entries_of


class Unsupported(NearfitError):
    """No state of the node would let it through."""


class NoRoom(NearfitError):
    pass


@dataclass(frozen=True, slots=True)
class Request:
    pod: PodUid
    container: str
    entry: Entry
    """What would be stored, with the container's own request as its quantity."""
    total: int
    """The bytes that the whole pod requests."""
    hint: frozenset[NumaId] = frozenset()
    resizing: bool = False
    debug: bool = False

    @property
    def is_left_alone(self) -> bool:
        return self.debug or self.entry.role is Role.INIT

    def check(self, state: NodeState) -> None:
        entry = self.entry
        if unknown := self.hint - state.machine.node.keys():
            raise Unsupported(
                f"the hint names NUMA node {min(unknown)}, and there are {join_ids(state.machine.node)}"
            )
        if self.is_left_alone:
            return
        if entry.level is Level.DEDICATED and not entry.binding:
            raise Unsupported('dedicated_cores needs "numa_binding": "true" in the memory enhancement')
        if self.resizing and entry.level in (Level.DEDICATED, Level.RECLAIMED):
            raise Unsupported(f"a {entry.level} pod cannot be resized in place. Create it again.")

    def holds_pod_charge(self, state: NodeState) -> bool:
        """Whether this container holds a bound pod's charge. A second main container does not."""
        if not self.entry.is_bound or self.entry.role is Role.SIDECAR:
            return False
        name, held = holder(entries_of(state, self.pod)) or (self.container, self.entry)
        return name == self.container or Role.POD in (held.role, self.entry.role)

    def held(self, state: NodeState) -> Entry | None:
        """The pod's charge so far, which a resize needs."""
        found = holder(entries_of(state, self.pod))
        if self.resizing and not found:
            raise Unsupported(f"container {quote(self.container)} has no allocation that could be resized")
        return found[1] if found else None

    def others(self, state: NodeState) -> NodeState:
        """The state without this pod's allocations, from any API."""
        return state.without([self.pod]) if self.pod in state.numa_pins else state
