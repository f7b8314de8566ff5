"""The resource manager: the one writer of the node's state. Every change runs on its thread."""

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import TypeVar

from nearfit.config.node import ManagerSettings
from nearfit.host import procfs
from nearfit.host.cdi import Edits
from nearfit.host.cgroups import Cgroups
from nearfit.host.inventory import Inventory
from nearfit.kube.pods import NodePods
from nearfit.model.allocation import Allocation, DeviceShare
from nearfit.model.limits import InForce, ShareSample, strongest
from nearfit.model.machine import CORDONED, Machine
from nearfit.model.state import NodeState
from nearfit.model.units import GpuUuid, PodUid, join_ids
from nearfit.node.manager.pod_snapshot import PodSnapshot
from nearfit.node.manager.protocols import Enforcer, Frontend, Observer
from nearfit.node.manager.store import StateStore
from nearfit.node.manager.transaction import Transaction
from nearfit.placement.unallocated import MemoryUse, unallocated_use
from nearfit.runtime.conditions import Conditions
from nearfit.runtime.tasks import TaskRunner

_Result = TypeVar("_Result")


class ResourceManager:
    """Any thread may use `state`, `submit`, `call` and `in_force`. The rest is for its own thread."""

    def __init__(
        self,
        settings: ManagerSettings,
        store: StateStore,
        inventory: Inventory,
        api: NodePods | None,
        tasks: TaskRunner,
        clock: Callable[[], float] = time.monotonic,
        memory_use: Callable[[], Mapping[GpuUuid, MemoryUse]] = dict,
    ) -> None:
        self.frontends: list[Frontend] = []
        self.enforcers: list[Enforcer] = []
        self.observers: list[Observer] = []
        self.conditions = Conditions()
        self.cgroups = Cgroups(settings.cgroup_root)
        self.boot_id = procfs.boot_id(settings.proc_root)
        self.has_checkpoint = store.restored
        """Whether the state came from an intact checkpoint when this process started."""
        self.evicting: frozenset[PodUid] = frozenset()
        """Waiting pods that are being evicted, and must not be placed meanwhile."""
        self._store, self._inventory, self._api = store, inventory, api
        self._clock, self._memory_use = clock, memory_use
        self._thread = tasks.pool("manager")
        self.reboot_grace = settings.reboot_grace
        self._grace_ends: float | None = None
        if store.state.boot_id == self.boot_id:
            inventory.resume(store.state.machine)
        self.hardware = inventory.machine(store.state)
        """The machine before any front end has cordoned a GPU."""
        self.conditions.set("checkpoint at start", [store.damage])

    @property
    def state(self) -> NodeState:
        return self._store.state

    def submit(self, work: Callable[[], _Result]) -> Future[_Result]:
        return self._thread.submit(work)

    async def call(self, work: Callable[[], _Result]) -> _Result:
        return await asyncio.wrap_future(self.submit(work))

    def update(self, change: Callable[[Transaction], _Result]) -> _Result:
        """Returns once the change is on disk. If it raises or cannot be written, the state is as it was."""
        transaction = Transaction(self.state, self.boot_id)
        result = change(transaction)
        if transaction.state is not self.state:
            self._commit(transaction.state)
        return result

    def pods(self, *, afresh: bool = False) -> PodSnapshot:
        cgroups = self.cgroups.pods(afresh=afresh)
        # The grace runs from when the kubelet's cgroup is first seen, because no pod can return before that.
        if self._grace_ends is None:
            self._grace_ends = self._clock() + self.reboot_grace
        return PodSnapshot(cgroups, self.boot_id, self._clock() < self._grace_ends, self._api)

    def sync(self, pods: PodSnapshot) -> NodeState:
        """Releases what has ended and then allocates for the pods that wait, all in one write."""
        before, transaction = self.state, Transaction(self.state, self.boot_id)
        for frontend in self.frontends:
            frontend.sync(transaction, pods)
        transaction.state = self._with_observations(transaction.state, pods)
        for frontend in self.frontends:
            frontend.admit(transaction, pods)
        self._commit(state := transaction.state)
        self.evicting = self.evicting and self.evicting.intersection(state.waiting)
        for frontend in self.frontends:
            frontend.deliver(before, state, pods)
        return state

    def reconcile(self) -> None:
        """Checks the state against the hardware and the pods. A step that fails spares the others."""
        conditions, pods = self.conditions, None
        with conditions.noting("inventory"):
            self.hardware = self._inventory.machine(self.state)
        with conditions.noting("cgroups"):
            pods = self.pods()
        for frontend in self.frontends:
            frontend.refresh(pods)
        self._store.observe(self._cordoned(self.state))
        self._store.rewrite_if_missing()
        with conditions.noting("checkpoint"):
            if pods:
                self.sync(pods)
            elif not any(frontend.needs_cgroups for frontend in self.frontends):
                self._store.commit(self.state)
        for enforcer in self.enforcers:
            with conditions.noting(type(enforcer)):
                if pods:
                    enforcer.reconcile(self.state, pods)
        for observer in self.observers:
            observer.on_state(self.state)
        conditions.set("cluster", _warnings_of(self.observers))
        conditions.set("machine", self._warnings())
        for frontend in self.frontends:
            frontend.publish(self.state, pods)

    def begin_eviction(self, pod: PodUid) -> str:
        """Keeps a waiting pod from being placed. Returns why it waits, or nothing if it no longer does."""
        if reason := self.state.waiting.get(pod, ""):
            self.evicting |= {pod}
        return reason

    def cancel_eviction(self, pod: PodUid) -> None:
        self.evicting -= {pod}

    def enforce(self, allocation: Allocation, pods: PodSnapshot) -> None:
        """A front end calls this before it lets a container start. It is harmless to repeat."""
        for enforcer in self.enforcers:
            enforcer.apply(allocation, self.state, pods)

    def edits(self, allocation: Allocation, share: DeviceShare) -> list[Edits]:
        return [edits for enforcer in self.enforcers for edits in enforcer.edits(allocation, share)]

    def in_force(self, sample: ShareSample) -> InForce:
        return strongest(tuple([enforcer.in_force(sample) for enforcer in self.enforcers]))

    def _commit(self, state: NodeState) -> None:
        self._store.commit(state)
        for observer in self.observers:
            observer.on_state(state)

    def _with_observations(self, state: NodeState, pods: PodSnapshot) -> NodeState:
        if (in_use := unallocated_use(state, self._memory_use(), pods.cgroups)) != state.unallocated_use:
            state = replace(state, unallocated_use=in_use)
        machine = self._cordoned(state)
        if (machine, self.boot_id) != (state.machine, state.boot_id):
            state = replace(state, machine=machine, boot_id=self.boot_id)
        return state

    def _cordoned(self, state: NodeState) -> Machine:
        parts: list[Observer | Frontend] = [*self.observers, *self.frontends]
        gpus = tuple(
            gpu.with_cordons([part.cordon_reason(gpu, state) for part in parts]) for gpu in self.hardware.gpus
        )
        return self.hardware if gpus == self.hardware.gpus else replace(self.hardware, gpus=gpus)

    def _warnings(self) -> Iterator[str]:
        state = self.state
        yield from self._inventory.warnings()
        yield self._inventory.unmatched_selection()
        yield from state.overcommitments()
        yield from _warnings_of(self.enforcers)
        if over := join_ids(gpu.index for gpu in state.machine.gpus if gpu.uuid in state.unallocated_use):
            yield f"GPU {over} has more memory in use than is allocated. See 'nearfit top'."
        for gpu in state.machine.gpus:
            if gpu.unavailable not in ("", CORDONED):
                yield f"GPU {gpu.index} {'is unhealthy' if gpu.fault else 'is withheld'}: {gpu.unavailable}."
        if self._api and self._api.error:
            yield f"New pods wait, because the API server cannot be reached: {self._api.error}"


def _warnings_of(parts: Sequence[Enforcer | Observer]) -> Iterator[str]:
    return (text for part in parts for text in part.warnings())
