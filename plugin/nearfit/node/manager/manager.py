"""Every decision on the node: placing pods and ending grants. All of it runs on one thread."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Protocol, TypeVar

from nearfit.config.knobs import KnobRule
from nearfit.config.node import NodeSettings
from nearfit.host import procfs
from nearfit.host.cgroups import Cgroups
from nearfit.host.files import require_writable
from nearfit.host.inventory import Inventory
from nearfit.kube.pods import NodePods
from nearfit.kubelet.device_checkpoint import DeviceCheckpoint, device_checkpoint_file
from nearfit.kubelet.manager_state import KubeletManagerState
from nearfit.model import names
from nearfit.model.errors import NearfitError
from nearfit.model.machine import Machine
from nearfit.model.state import NodeState
from nearfit.model.units import GpuUuid, PodUid, join_ids
from nearfit.node.controllers.pending_pods import Leaving
from nearfit.node.delivery import Delivery
from nearfit.node.enforcers.driver_cap import Limits
from nearfit.node.frontends.deviceplugin import recovery
from nearfit.node.frontends.deviceplugin.applier import AllocationApplier
from nearfit.node.frontends.deviceplugin.conflicts import Conflict, ConflictDetector
from nearfit.node.frontends.deviceplugin.cordons import cordon
from nearfit.node.frontends.deviceplugin.device_lists import DeviceList, Holders, device_lists_for
from nearfit.node.frontends.deviceplugin.requests import NotSeenYet, request_of
from nearfit.node.frontends.deviceplugin.slice_specs import SliceSpecs
from nearfit.node.frontends.deviceplugin.whole_gpus import Gates, Terms
from nearfit.node.frontends.deviceplugin.whole_specs import WholeSpecs
from nearfit.node.frontends.qrm.reconciler import QrmReconciler
from nearfit.node.manager.pod_snapshot import PodSnapshot
from nearfit.node.manager.store import StateStore
from nearfit.placement.fit import Refusal, place
from nearfit.placement.unallocated import MemoryUse, unallocated_use
from nearfit.runtime.conditions import Conditions

_REPAIR_SECONDS = 3
_Result = TypeVar("_Result")


class Refused(NearfitError):
    """The pod waits, and the kubelet will ask again."""


class UnknownDevices(NearfitError):
    pass


class Listener(Protocol):
    leaving: Leaving

    def on_state(self, state: NodeState) -> None: ...
    def troubles(self) -> Iterable[str]: ...


class ResourceManager:
    def __init__(
        self,
        settings: NodeSettings,
        store: StateStore,
        inventory: Inventory,
        api: NodePods | None,
        limits: Limits,
        clock: Callable[[], float] = time.monotonic,
        *,
        listener: Listener | None = None,
        knobs: Mapping[str, KnobRule] | None = None,
        memory_use: Callable[[], Mapping[GpuUuid, MemoryUse]] = dict,
    ) -> None:
        self._thread = ThreadPoolExecutor(1, "keeper")
        self.upkeep = QrmReconciler(settings.qrm_residual_grace, knobs or {})
        self._listener = listener
        self._leaving = listener.leaving if listener else Leaving()
        self.conditions = Conditions()
        self._limits = limits
        self._settings, self._store, self._inventory, self._api = settings, store, inventory, api
        self._clock = clock
        self._boot_id = procfs.boot_id(settings.proc_root)
        self._cgroups = Cgroups(settings.cgroup_root)
        self._assignments = device_checkpoint_file(settings.plugins_dir)
        self._managers = KubeletManagerState(settings.kubelet_dir)
        self._memory_use = memory_use
        self._delivery = Delivery(settings, clock)
        self._whole_specs, self._gates = WholeSpecs(settings, self._delivery), Gates(settings)
        self._surveyed: Machine | None = None
        self.whole_terms = Terms()
        """Any thread may read them."""
        self._specs = SliceSpecs(settings, self._delivery)
        self._handover = AllocationApplier(settings, self._specs, self._managers, self.conditions)
        self._rivals = ConflictDetector(settings, clock, api)
        self._conflict: Conflict | None = None
        if store.state.boot_id == self._boot_id:
            inventory.resume(store.state.machine)
        self._hardware = inventory.machine(store.state)
        self._recovering = not store.restored
        self._grace_ends: float | None = None
        self._repair_due = clock()
        self._waiters_tried_on: NodeState | None = None
        self._holders = Holders()
        self._offered: tuple[tuple[object, ...], dict[str, DeviceList]] = ((), {})
        self.conditions.set("checkpoint at start", [store.damage])

    @property
    def state(self) -> NodeState:
        """Any thread may read them."""
        return self._store.state

    def later(self, work: Callable[[], _Result]) -> Awaitable[_Result]:
        """Runs it on the keeper's thread."""
        return asyncio.wrap_future(self._thread.submit(work))

    def commit(self, state: NodeState) -> None:
        """For a decision that was made elsewhere, on these books and this thread."""
        if state is not self._store.state:
            self._store.commit(state)
            if self._listener:
                self._listener.on_state(state)

    def prepare(self, resource: str, ids: frozenset[str]) -> None:
        """Returns once the container that holds these IDs can start on its grant."""
        assignments = self._assignments.read()
        holders = assignments.holders(resource, ids) if assignments else []
        snapshot = self._look(assignments)
        if holders and not any(pod in snapshot.cgroups for pod, _ in holders):
            snapshot = self._look(assignments, afresh=True)
        starting = [(pod, container) for pod, container in holders if pod in snapshot.cgroups]
        if not starting:
            raise UnknownDevices(
                f"no live pod holds exactly these {len(ids)} IDs of {resource} in {self._assignments.path}. "
                "Check that --kubelet-dir and --cgroup-root are the host's."
            )
        state = self._store.state
        # A container that restarts on its grant needs no write, so a full disk does not stop it.
        if not all(pod in state.pods and state.pods[pod].boot_id == self._boot_id for pod, _ in starting):
            state = self._decide(snapshot, starting)
        # A race in the kubelet can give two pods the same IDs. Each has its own CDI names, so one that
        # was refused still cannot start.
        placed = {pod: container for pod, container in starting if pod in state.pods}
        if not placed:
            pod = starting[0][0]
            if self._api and (self._api.get(pod) is None or pod not in state.waiting):
                raise NotSeenYet.on(self._api)
            raise Refused(state.waiting[pod])
        for pod, container in placed.items():
            _refuse_broken_gpus(state, pod, container)
            self._handover.apply(pod, state, snapshot)

    def reconcile(self) -> dict[str, DeviceList]:
        """Each step fails alone. Returns what to offer the kubelet now."""
        conditions, assignments, snapshot, began = self.conditions, None, None, self._clock()
        with conditions.noting("inventory"):
            self._hardware = self._inventory.machine(self._store.state)
        with conditions.noting("assignments"):
            assignments = self._assignments.read()
        serves_devices = self._settings.serves_devices
        with conditions.noting("rivals"):
            self._conflict = self._find_rival(assignments) if serves_devices else None
        with conditions.noting("cgroups"):
            snapshot = self._look(assignments)
        self._store.observe(cordon(self._hardware, self._store.state, snapshot, self._conflict))
        self._store.rewrite_if_missing()
        self._holders = self._holders.updated(assignments, snapshot.cgroups if snapshot else None)
        repair_is_due = serves_devices and self._clock() >= self._repair_due
        if repair_is_due or (serves_devices and self._hardware is not self._surveyed):
            with conditions.noting("whole GPUs"):
                self._survey()
        with conditions.noting("ledger"):
            if snapshot:
                self._decide(snapshot)
            elif not serves_devices:
                self._store.commit(self._store.state)
        if repair_is_due:
            self._repair_due = self._clock() + _REPAIR_SECONDS
            with conditions.noting("mounts"):
                require_writable(self._settings.cdi_dir, "--cdi-dir")
                if snapshot:
                    require_writable(Path(self._cgroups.top().path), "--cgroup-root")
            with conditions.noting("repair"):
                if snapshot:
                    self._delivery.forget_all_but(snapshot.cgroups)
                    self._gates.open(self._store.state, snapshot)
                    self._handover.repair(self._store.state, snapshot)
        if snapshot:
            with conditions.noting("caps"):
                self._limits.update(self._store.state, snapshot.cgroups)
        if self._listener:
            self._listener.on_state(self._store.state)
            conditions.set("cluster", self._listener.troubles())
        conditions.set("machine", self._troubles())
        self.whole_terms = Terms.of(self._store.state, snapshot, self._whole_specs.defined, began)
        return self._offers() if serves_devices else {}

    def obstacles(self) -> list[str]:
        """What keeps every new pod from being placed. Any thread may ask."""
        if not self._settings.serves_devices:
            return self.conditions.of("ledger")
        found = self.conditions.of("assignments", "cgroups", "ledger", "mounts")
        if self._api and not self._api.is_current:
            found.append(f"the API server has not listed the node's pods: {self._api.error or 'not yet'}")
        return found

    def _find_rival(self, assignments: DeviceCheckpoint | None) -> Conflict | None:
        ours = self._offered[1].get(names.WHOLE_GPU)
        listed = ours.items.keys() if ours and not ours.contested else set[str]()
        # At our start, the kubelet still has the list that the last instance sent.
        held = set[str]() if self._offered[0] else self._store.state.held_whole
        return self._rivals.find(self._hardware, assignments, listed | held)

    def _survey(self) -> None:
        self._surveyed = self._hardware
        self.conditions.set(
            "delivery", (found.text for found in self._delivery.refresh(self._hardware).findings())
        )
        self._define_whole_gpus()

    def _define_whole_gpus(self) -> None:
        state, contested = self._store.state, bool(self._conflict and self._conflict.takes_whole)
        held = state.held_whole | self._holders.whole_ids()
        self._whole_specs.define(self._hardware, state, held, contested=contested)

    def _look(self, assignments: DeviceCheckpoint | None, *, afresh: bool = False) -> PodSnapshot:
        cgroups = self._cgroups.pods(afresh=afresh)
        # The grace runs from when the kubelet's cgroup is first seen: before that no pod can return.
        if self._grace_ends is None:
            self._grace_ends = self._clock() + self._settings.reboot_grace
        return PodSnapshot(cgroups, assignments, self._boot_id, self._clock() < self._grace_ends, self._api)

    def _decide(self, snapshot: PodSnapshot, starting: Collection[tuple[PodUid, str]] = ()) -> NodeState:
        """Releases, then older waiters, then the pods that are starting: one write for all of it."""
        before = self._store.state
        state = self._settle(before, snapshot, starting)
        new = [pod for pod, _ in starting if pod not in state.pods]
        room_changed = self._waiters_tried_on is None or _room(state) != _room(self._waiters_tried_on)
        queue = [*(state.waiting if room_changed else ()), *new]
        complete = True
        with self._leaving.lock:
            for pod in dict.fromkeys(queue):
                state, tried = self._offer_room(state, pod, snapshot)
                complete &= tried
            self._store.commit(state)
        # Recovery is not over while the kubelet has a checkpoint that we could not read.
        self._recovering &= snapshot.assignments is None and self._assignments.path.exists()
        self._waiters_tried_on = state if complete else None
        if self._listener:
            self._listener.on_state(state)
        self._handover.tidy(state)
        if state.whole is not before.whole:
            if self._surveyed:
                with self.conditions.noting("whole GPUs"):
                    self._define_whole_gpus()
            with self.conditions.noting("repair"):
                self._gates.open(state, snapshot)
        changed = (pod for pod, allocation in state.pods.items() if before.pods.get(pod) is not allocation)
        self._handover.apply_all(
            [p for p in changed if p in snapshot.cgroups and p not in new], state, snapshot
        )
        return state

    def _settle(
        self, state: NodeState, snapshot: PodSnapshot, starting: Collection[tuple[PodUid, str]]
    ) -> NodeState:
        state = recovery.adopt_specs(state.without(snapshot.ended(state)), snapshot, self._specs)
        if self._recovering:
            state = recovery.suspect_the_rest(state, snapshot)
        state = recovery.clear_suspects(state, snapshot, self._settings.log_root, starting)
        state = self.upkeep.apply(recovery.welcome_back(state, snapshot), snapshot, self._clock())
        state = self._gates.settle(state, snapshot, self._whole_specs.obstacle)
        if (in_use := unallocated_use(state, self._memory_use(), snapshot.cgroups)) != state.unallocated_use:
            state = replace(state, unallocated_use=in_use)
        machine = cordon(self._hardware, state, snapshot, self._conflict)
        if (machine, self._boot_id) != (state.machine, state.boot_id):
            state = replace(state, machine=machine, boot_id=self._boot_id)
        return state

    def _offer_room(self, state: NodeState, pod: PodUid, snapshot: PodSnapshot) -> tuple[NodeState, bool]:
        """The books with the pod placed or waiting, and whether enough was known of it to try."""
        claims = snapshot.claims(pod)
        if not claims or pod in self._leaving.pods:
            return state, False
        try:
            outcome = place(state, request_of(pod, claims, state.machine, self._managers, self._api))
        except NearfitError as error:
            unseen = isinstance(error, NotSeenYet)
            # It is normal to be a moment behind the kubelet, and not worth a write.
            if unseen and self._api and not self._api.error:
                return state, pod not in state.waiting
            return state.with_waiter(pod, str(error)), not unseen
        if isinstance(outcome, Refusal):
            return state.with_waiter(pod, outcome.explain()), True
        return state.with_allocation(replace(outcome, boot_id=self._boot_id)), True

    def _troubles(self) -> Iterator[str]:
        state = self._store.state
        yield from self._inventory.troubles()
        yield self._inventory.unmatched_selection()
        yield from state.overbookings()
        yield from self._limits.troubles()
        yield from self._whole_specs.defined.warnings
        if over := join_ids(gpu.index for gpu in state.machine.gpus if gpu.uuid in state.unallocated_use):
            yield f"GPU {over} has more memory in use than is allocated. See 'nearfit top'."
        for gpu in state.machine.gpus:
            if gpu.unavailable:
                yield f"GPU {gpu.index} {'is unhealthy' if gpu.fault else 'is withheld'}: {gpu.unavailable}."
        if self._api and self._api.error:
            yield f"New pods wait, because the API server cannot be reached: {self._api.error}"

    def _offers(self) -> dict[str, DeviceList]:
        state, holders, conflict = inputs = (self._store.state, self._holders, self._conflict)
        if inputs != self._offered[0]:
            self._offered = (
                inputs,
                device_lists_for(state, holders, whole_contested=bool(conflict and conflict.takes_whole)),
            )
        return self._offered[1]


def _room(state: NodeState) -> tuple[object, ...]:
    return state.machine, state.pods, state.whole, state.unaccounted, state.qrm_holders, state.unallocated_use


def _refuse_broken_gpus(state: NodeState, pod: PodUid, container: str) -> None:
    for held in state.pods[pod].slices:
        for uuid in held.gpus if held.container == container else ():
            if (gpu := state.machine.gpu.get(uuid)) and gpu.fault:
                raise Refused(
                    f"its GPU {gpu.index} is unhealthy: {gpu.fault}. "
                    "It starts when the GPU is well; delete the pod to have it placed elsewhere."
                )
