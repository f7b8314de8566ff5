"""Every decision on the node: placing pods and ending grants. All of it runs on one thread."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Protocol, TypeVar

from nearfit.config.knobs import KnobRule
from nearfit.config.settings import Settings
from nearfit.host import procfs
from nearfit.host.cgroups import Cgroups
from nearfit.host.files import require_writable
from nearfit.host.inventory import Inventory
from nearfit.kube.pods import NodePods
from nearfit.kubelet.device_checkpoint import Assignments, assignments_file
from nearfit.kubelet.manager_state import Managers
from nearfit.model import names
from nearfit.model.errors import NearfitError
from nearfit.model.machine import Machine
from nearfit.model.state import Books
from nearfit.model.units import GpuUuid, PodUid, join_ids
from nearfit.node.controllers.pending_pods import Leaving
from nearfit.node.delivery import Delivery
from nearfit.node.enforcers.driver_cap import Limits
from nearfit.node.frontends.deviceplugin import recovery
from nearfit.node.frontends.deviceplugin.applier import Handover
from nearfit.node.frontends.deviceplugin.conflicts import Rival, Rivals
from nearfit.node.frontends.deviceplugin.cordons import withhold
from nearfit.node.frontends.deviceplugin.device_lists import Holders, Offer, offers_for
from nearfit.node.frontends.deviceplugin.requests import NotSeenYet, demand_of
from nearfit.node.frontends.deviceplugin.slice_specs import Specs
from nearfit.node.frontends.deviceplugin.whole_gpus import Gates, Terms
from nearfit.node.frontends.deviceplugin.whole_specs import WholeSpecs
from nearfit.node.frontends.qrm.reconciler import Upkeep
from nearfit.node.manager.pod_snapshot import Sighting
from nearfit.node.manager.store import Ledger
from nearfit.placement.fit import Refusal, place
from nearfit.placement.unallocated import MemoryUse, unbooked
from nearfit.runtime.conditions import Problems

_REPAIR_SECONDS = 3
_Result = TypeVar("_Result")


class Refused(NearfitError):
    """The pod waits, and the kubelet will ask again."""


class UnknownDevices(NearfitError):
    pass


class Listener(Protocol):
    leaving: Leaving

    def on_books(self, books: Books) -> None: ...
    def troubles(self) -> Iterable[str]: ...


class Keeper:
    def __init__(
        self,
        settings: Settings,
        ledger: Ledger,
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
        self.upkeep = Upkeep(settings.qrm_residual_grace, knobs or {})
        self._listener = listener
        self._leaving = listener.leaving if listener else Leaving()
        self.problems = Problems()
        self._limits = limits
        self._settings, self._ledger, self._inventory, self._api = settings, ledger, inventory, api
        self._clock = clock
        self._boot_id = procfs.boot_id(settings.proc_root)
        self._cgroups = Cgroups(settings.cgroup_root)
        self._assignments = assignments_file(settings.plugins_dir)
        self._managers = Managers(settings.kubelet_dir)
        self._memory_use = memory_use
        self._delivery = Delivery(settings, clock)
        self._whole_specs, self._gates = WholeSpecs(settings, self._delivery), Gates(settings)
        self._surveyed: Machine | None = None
        self.whole_terms = Terms()
        """Any thread may read them."""
        self._specs = Specs(settings, self._delivery)
        self._handover = Handover(settings, self._specs, self._managers, self.problems)
        self._rivals = Rivals(settings, clock, api)
        self._rival: Rival | None = None
        if ledger.books.boot_id == self._boot_id:
            inventory.resume(ledger.books.machine)
        self._hardware = inventory.machine(ledger.books)
        self._recovering = not ledger.restored
        self._grace_ends: float | None = None
        self._repair_due = clock()
        self._waiters_tried_on: Books | None = None
        self._holders = Holders()
        self._offered: tuple[tuple[object, ...], dict[str, Offer]] = ((), {})
        self.problems.set("checkpoint at start", [ledger.damage])

    @property
    def books(self) -> Books:
        """Any thread may read them."""
        return self._ledger.books

    def later(self, work: Callable[[], _Result]) -> Awaitable[_Result]:
        """Runs it on the keeper's thread."""
        return asyncio.wrap_future(self._thread.submit(work))

    def commit(self, books: Books) -> None:
        """For a decision that was made elsewhere, on these books and this thread."""
        if books is not self._ledger.books:
            self._ledger.commit(books)
            if self._listener:
                self._listener.on_books(books)

    def prepare(self, resource: str, ids: frozenset[str]) -> None:
        """Returns once the container that holds these IDs can start on its grant."""
        assignments = self._assignments.read()
        holders = assignments.holders(resource, ids) if assignments else []
        sighting = self._look(assignments)
        if holders and not any(pod in sighting.cgroups for pod, _ in holders):
            sighting = self._look(assignments, afresh=True)
        starting = [(pod, container) for pod, container in holders if pod in sighting.cgroups]
        if not starting:
            raise UnknownDevices(
                f"no live pod holds exactly these {len(ids)} IDs of {resource} in {self._assignments.path}. "
                "Check that --kubelet-dir and --cgroup-root are the host's."
            )
        books = self._ledger.books
        # A container that restarts on its grant needs no write, so a full disk does not stop it.
        if not all(pod in books.pods and books.pods[pod].boot_id == self._boot_id for pod, _ in starting):
            books = self._decide(sighting, starting)
        # A race in the kubelet can give two pods the same IDs. Each has its own CDI names, so one that
        # was refused still cannot start.
        placed = {pod: container for pod, container in starting if pod in books.pods}
        if not placed:
            pod = starting[0][0]
            if self._api and (self._api.get(pod) is None or pod not in books.waiting):
                raise NotSeenYet.on(self._api)
            raise Refused(books.waiting[pod])
        for pod, container in placed.items():
            _refuse_broken_gpus(books, pod, container)
            self._handover.apply(pod, books, sighting)

    def reconcile(self) -> dict[str, Offer]:
        """Each step fails alone. Returns what to offer the kubelet now."""
        problems, assignments, sighting, began = self.problems, None, None, self._clock()
        with problems.noting("inventory"):
            self._hardware = self._inventory.machine(self._ledger.books)
        with problems.noting("assignments"):
            assignments = self._assignments.read()
        serves_devices = self._settings.serves_devices
        with problems.noting("rivals"):
            self._rival = self._find_rival(assignments) if serves_devices else None
        with problems.noting("cgroups"):
            sighting = self._look(assignments)
        self._ledger.observe(withhold(self._hardware, self._ledger.books, sighting, self._rival))
        self._ledger.rewrite_if_missing()
        self._holders = self._holders.updated(assignments, sighting.cgroups if sighting else None)
        repair_is_due = serves_devices and self._clock() >= self._repair_due
        if repair_is_due or (serves_devices and self._hardware is not self._surveyed):
            with problems.noting("whole GPUs"):
                self._survey()
        with problems.noting("ledger"):
            if sighting:
                self._decide(sighting)
            elif not serves_devices:
                self._ledger.commit(self._ledger.books)
        if repair_is_due:
            self._repair_due = self._clock() + _REPAIR_SECONDS
            with problems.noting("mounts"):
                require_writable(self._settings.cdi_dir, "--cdi-dir")
                if sighting:
                    require_writable(Path(self._cgroups.top().path), "--cgroup-root")
            with problems.noting("repair"):
                if sighting:
                    self._delivery.forget_all_but(sighting.cgroups)
                    self._gates.open(self._ledger.books, sighting)
                    self._handover.repair(self._ledger.books, sighting)
        if sighting:
            with problems.noting("caps"):
                self._limits.update(self._ledger.books, sighting.cgroups)
        if self._listener:
            self._listener.on_books(self._ledger.books)
            problems.set("cluster", self._listener.troubles())
        problems.set("machine", self._troubles())
        self.whole_terms = Terms.of(self._ledger.books, sighting, self._whole_specs.defined, began)
        return self._offers() if serves_devices else {}

    def obstacles(self) -> list[str]:
        """What keeps every new pod from being placed. Any thread may ask."""
        if not self._settings.serves_devices:
            return self.problems.of("ledger")
        found = self.problems.of("assignments", "cgroups", "ledger", "mounts")
        if self._api and not self._api.is_current:
            found.append(f"the API server has not listed the node's pods: {self._api.error or 'not yet'}")
        return found

    def _find_rival(self, assignments: Assignments | None) -> Rival | None:
        ours = self._offered[1].get(names.WHOLE_GPU)
        listed = ours.items.keys() if ours and not ours.contested else set[str]()
        # At our start, the kubelet still has the list that the last instance sent.
        held = set[str]() if self._offered[0] else self._ledger.books.held_whole
        return self._rivals.find(self._hardware, assignments, listed | held)

    def _survey(self) -> None:
        self._surveyed = self._hardware
        self.problems.set(
            "delivery", (found.text for found in self._delivery.refresh(self._hardware).findings())
        )
        self._define_whole_gpus()

    def _define_whole_gpus(self) -> None:
        books, contested = self._ledger.books, bool(self._rival and self._rival.takes_whole)
        held = books.held_whole | self._holders.whole_ids()
        self._whole_specs.define(self._hardware, books, held, contested=contested)

    def _look(self, assignments: Assignments | None, *, afresh: bool = False) -> Sighting:
        cgroups = self._cgroups.pods(afresh=afresh)
        # The grace runs from when the kubelet's cgroup is first seen: before that no pod can return.
        if self._grace_ends is None:
            self._grace_ends = self._clock() + self._settings.reboot_grace
        return Sighting(cgroups, assignments, self._boot_id, self._clock() < self._grace_ends, self._api)

    def _decide(self, sighting: Sighting, starting: Collection[tuple[PodUid, str]] = ()) -> Books:
        """Releases, then older waiters, then the pods that are starting: one write for all of it."""
        before = self._ledger.books
        books = self._settle(before, sighting, starting)
        new = [pod for pod, _ in starting if pod not in books.pods]
        room_changed = self._waiters_tried_on is None or _room(books) != _room(self._waiters_tried_on)
        queue = [*(books.waiting if room_changed else ()), *new]
        complete = True
        with self._leaving.lock:
            for pod in dict.fromkeys(queue):
                books, tried = self._offer_room(books, pod, sighting)
                complete &= tried
            self._ledger.commit(books)
        # Recovery is not over while the kubelet has a checkpoint that we could not read.
        self._recovering &= sighting.assignments is None and self._assignments.path.exists()
        self._waiters_tried_on = books if complete else None
        if self._listener:
            self._listener.on_books(books)
        self._handover.tidy(books)
        if books.whole is not before.whole:
            if self._surveyed:
                with self.problems.noting("whole GPUs"):
                    self._define_whole_gpus()
            with self.problems.noting("repair"):
                self._gates.open(books, sighting)
        changed = (pod for pod, grant in books.pods.items() if before.pods.get(pod) is not grant)
        self._handover.apply_all(
            [p for p in changed if p in sighting.cgroups and p not in new], books, sighting
        )
        return books

    def _settle(self, books: Books, sighting: Sighting, starting: Collection[tuple[PodUid, str]]) -> Books:
        books = recovery.adopt_specs(books.without(sighting.ended(books)), sighting, self._specs)
        if self._recovering:
            books = recovery.suspect_the_rest(books, sighting)
        books = recovery.clear_suspects(books, sighting, self._settings.log_root, starting)
        books = self.upkeep.apply(recovery.welcome_back(books, sighting), sighting, self._clock())
        books = self._gates.settle(books, sighting, self._whole_specs.obstacle)
        if (in_use := unbooked(books, self._memory_use(), sighting.cgroups)) != books.unbooked:
            books = replace(books, unbooked=in_use)
        machine = withhold(self._hardware, books, sighting, self._rival)
        if (machine, self._boot_id) != (books.machine, books.boot_id):
            books = replace(books, machine=machine, boot_id=self._boot_id)
        return books

    def _offer_room(self, books: Books, pod: PodUid, sighting: Sighting) -> tuple[Books, bool]:
        """The books with the pod placed or waiting, and whether enough was known of it to try."""
        claims = sighting.claims(pod)
        if not claims or pod in self._leaving.pods:
            return books, False
        try:
            outcome = place(books, demand_of(pod, claims, books.machine, self._managers, self._api))
        except NearfitError as error:
            unseen = isinstance(error, NotSeenYet)
            # It is normal to be a moment behind the kubelet, and not worth a write.
            if unseen and self._api and not self._api.error:
                return books, pod not in books.waiting
            return books.with_waiter(pod, str(error)), not unseen
        if isinstance(outcome, Refusal):
            return books.with_waiter(pod, outcome.explain()), True
        return books.with_grant(replace(outcome, boot_id=self._boot_id)), True

    def _troubles(self) -> Iterator[str]:
        books = self._ledger.books
        yield from self._inventory.troubles()
        yield self._inventory.unmatched_selection()
        yield from books.overbookings()
        yield from self._limits.troubles()
        yield from self._whole_specs.defined.warnings
        if over := join_ids(gpu.index for gpu in books.machine.gpus if gpu.uuid in books.unbooked):
            yield f"GPU {over} has more memory in use than is allocated. See 'nearfit top'."
        for gpu in books.machine.gpus:
            if gpu.unavailable:
                yield f"GPU {gpu.index} {'is unhealthy' if gpu.fault else 'is withheld'}: {gpu.unavailable}."
        if self._api and self._api.error:
            yield f"New pods wait, because the API server cannot be reached: {self._api.error}"

    def _offers(self) -> dict[str, Offer]:
        books, holders, rival = inputs = (self._ledger.books, self._holders, self._rival)
        if inputs != self._offered[0]:
            self._offered = (
                inputs,
                offers_for(books, holders, whole_contested=bool(rival and rival.takes_whole)),
            )
        return self._offered[1]


def _room(books: Books) -> tuple[object, ...]:
    return books.machine, books.pods, books.whole, books.unaccounted, books.qrm_holders, books.unbooked


def _refuse_broken_gpus(books: Books, pod: PodUid, container: str) -> None:
    for held in books.pods[pod].slices:
        for uuid in held.gpus if held.container == container else ():
            if (gpu := books.machine.gpu.get(uuid)) and gpu.fault:
                raise Refused(
                    f"its GPU {gpu.index} is unhealthy: {gpu.fault}. "
                    "It starts when the GPU is well; delete the pod to have it placed elsewhere."
                )
