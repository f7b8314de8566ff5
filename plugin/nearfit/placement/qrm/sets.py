"""Which NUMA nodes each container may use now."""

from nearfit.model.allocation import QRM, SLICES
from nearfit.model.gpu_memory_nodes import cpuless_nodes, gpu_nodes, with_memory
from nearfit.model.qrm import Entries, Entry, Level, holder
from nearfit.model.state import NodeState
from nearfit.model.units import NumaId, PodUid

Nodes = frozenset[NumaId]


def entries_of(state: NodeState, pod: PodUid) -> Entries:
    return found.qrm if (found := state.of(QRM).get(pod)) else {}


def bound_pods(state: NodeState) -> dict[PodUid, Entry]:
    """Each pod that QRM has bound to NUMA nodes, with the entry that holds its charge."""
    return {
        pod: held[1] for pod, found in state.of(QRM).items() if found.numa and (held := holder(found.qrm))
    }


class Sets:
    """The NUMA nodes of QRM's containers, in one state of the node."""

    def __init__(self, state: NodeState) -> None:
        self._state = state
        self.every: Nodes = frozenset(node.id for node in state.machine.numa if node.has_host_memory)
        self._cpuless = with_memory(state.machine, cpuless_nodes(state.machine))
        held = bound_pods(state).values()
        self.shared = self.every.difference(*(entry.charges for entry in held))
        apart = (entry.charges for entry in held if entry.exclusive and entry.level is Level.DEDICATED)
        self._system = self.every.difference(*apart) or self.every

    def cpuset(self, pod: PodUid, entry: Entry, forbidden: Nodes) -> Nodes:
        """What the caller is told: the container's host memory, and the memory of its pod's GPUs."""
        nodes = self.of(pod, entry)
        # An empty set leaves the container alone. With a GPU's node only, it would have no host memory.
        if not nodes or not self._cpuless:
            return nodes
        known, incomplete = gpu_nodes(self._state, pod)
        return nodes | ((self._cpuless if incomplete else self._cpuless & known) - forbidden)

    def of(self, pod: PodUid, entry: Entry) -> Nodes:
        """The NUMA nodes of the container's host memory."""
        if entry.is_bound:
            found = holder(entries_of(self._state, pod))
            return frozenset(found[1].charges if found else ())
        # The pod's cgroup is pinned, and on cgroup v1 its containers must stay within that.
        if pod in self._state.of(SLICES) and (pin := self._state.of(SLICES)[pod].numa):
            return frozenset(pin)
        if entry.level is Level.SHARED:
            return self.shared
        return self._system if entry.level is Level.SYSTEM and entry.binding else self.every


def allocatable(state: NodeState) -> dict[NumaId, int]:
    """The bytes that QRM has allocated or still could, on each NUMA node with CPUs."""
    given = state.by_node(entry.charges for entry in bound_pods(state).values())
    return {node.id: state.numa_free[node.id] + given[node.id] for node in state.machine.numa if node.cpus}
