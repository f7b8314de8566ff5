"""What the manager asks of front ends, enforcers and observers.

Every method does nothing by default, so a class that inherits one of these writes only what it needs.
Unless a method says otherwise, the manager calls it on its own thread, one call at a time.
"""

from collections.abc import Iterable
from typing import Protocol

from nearfit.host.cdi import Edits
from nearfit.model.allocation import Allocation, DeviceShare
from nearfit.model.limits import UNLIMITED, InForce, ShareSample
from nearfit.model.machine import Gpu
from nearfit.model.state import NodeState
from nearfit.node.manager.pod_snapshot import PodSnapshot
from nearfit.node.manager.transaction import Transaction
from nearfit.runtime.tasks import TaskRunner


class Frontend(Protocol):
    """An API through which pods ask for resources. It changes only the allocations of its own sources.

    A reconciliation calls `refresh`, `sync`, `admit`, `deliver` and `publish`, in that order.
    When a container starts, the middle three run by themselves.
    """

    needs_cgroups: bool = False
    """It recovers allocations from the pods' cgroups, so nothing may be stored until they can be read."""

    async def run(self) -> None:
        """Serves the API on the event loop, until it is cancelled."""
        return

    def not_ready(self) -> list[str]:
        """Why the API is not being served. Any thread may ask."""
        return []

    def obstacles(self) -> list[str]:
        """What keeps every new pod from being placed, although the API is served. Any thread may ask."""
        return []

    def refresh(self, pods: PodSnapshot | None) -> None:
        """Reads its own sources of facts. `pods` is None if the cgroups cannot be read."""
        return

    def cordon_reason(self, gpu: Gpu, state: NodeState) -> str:
        """Why a healthy GPU must take no new allocation, if there is a reason."""
        return ""

    def sync(self, transaction: Transaction, pods: PodSnapshot) -> None:
        """Releases the allocations whose pods have ended, and restores those that are missing."""
        return

    def admit(self, transaction: Transaction, pods: PodSnapshot) -> None:
        """Allocates for pods that wait, once every front end has released what it can."""
        return

    def deliver(self, before: NodeState, state: NodeState, pods: PodSnapshot) -> None:
        """Lets containers start on what has just reached the checkpoint."""
        return

    def publish(self, state: NodeState, pods: PodSnapshot | None) -> None:
        """Advertises what the node has, and repairs what something else has undone."""
        return


class Enforcer(Protocol):
    """One kind of limit that holds containers to their allocations."""

    def start(self, tasks: TaskRunner) -> None:
        """Starts any work that is too slow for the manager's thread."""
        return

    def apply(self, allocation: Allocation, state: NodeState, pods: PodSnapshot) -> None:
        """Runs before each start of a container. A NearfitError keeps the container from starting."""
        return

    def edits(self, allocation: Allocation, share: DeviceShare) -> list[Edits]:
        """What to add to the container's CDI spec. A NearfitError keeps the container from starting."""
        return []

    def reconcile(self, state: NodeState, pods: PodSnapshot) -> None:
        """Brings the limits in line with the state, once a second."""
        return

    def in_force(self, sample: ShareSample) -> InForce:
        """Only what was seen to hold. The exporter's thread asks, so this changes nothing."""
        return UNLIMITED

    def warnings(self) -> Iterable[str]:
        return ()


class Observer(Protocol):
    """A controller that follows the state. It must not wait, so it only queues its work."""

    def on_state(self, state: NodeState) -> None:
        """Runs after each commit and each reconciliation."""
        return

    def cordon_reason(self, gpu: Gpu, state: NodeState) -> str:
        """Why a GPU must take no new allocation, if there is a reason. It hides any front end's reason."""
        return ""

    def warnings(self) -> Iterable[str]:
        return ()
