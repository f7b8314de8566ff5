"""The device-plugin front end, which ties slices and whole GPUs to the manager."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from nearfit.config.device_plugin import DeliverySettings
from nearfit.host.files import require_writable
from nearfit.kube.pods import NodePods
from nearfit.kubelet.calls import KubeletMetrics
from nearfit.kubelet.device_checkpoint import DeviceCheckpoint, device_checkpoint_file
from nearfit.kubelet.manager_state import KubeletManagerState
from nearfit.model import names
from nearfit.model.allocation import SLICES, WHOLE_GPUS
from nearfit.model.errors import NearfitError
from nearfit.model.machine import Gpu, Machine
from nearfit.model.request import asks_for_percent_alone
from nearfit.model.state import NodeState
from nearfit.model.units import PodUid
from nearfit.node.delivery import Delivery
from nearfit.node.frontends.deviceplugin.conflicts import Conflict, ConflictDetector
from nearfit.node.frontends.deviceplugin.cordons import cordon_reason
from nearfit.node.frontends.deviceplugin.device_lists import DeviceList, device_lists_for, whole_list
from nearfit.node.frontends.deviceplugin.gates import Gates
from nearfit.node.frontends.deviceplugin.holders import HolderTracker
from nearfit.node.frontends.deviceplugin.kubelet_pods import KubeletPods
from nearfit.node.frontends.deviceplugin.promises import Promises
from nearfit.node.frontends.deviceplugin.server import DevicePluginServer
from nearfit.node.frontends.deviceplugin.servicers import (
    CountedServicer,
    Servicer,
    UnknownDevices,
)
from nearfit.node.frontends.deviceplugin.slice_specs import SliceSpecs
from nearfit.node.frontends.deviceplugin.slices import Slices
from nearfit.node.frontends.deviceplugin.whole_admission import WholeGpuSnapshot
from nearfit.node.frontends.deviceplugin.whole_servicer import WholeServicer
from nearfit.node.frontends.deviceplugin.whole_specs import WholeSpecs
from nearfit.node.manager.manager import ResourceManager
from nearfit.node.manager.pod_snapshot import PodSnapshot
from nearfit.node.manager.protocols import Frontend
from nearfit.node.manager.transaction import Transaction
from nearfit.runtime.tasks import TaskRunner

_REPAIR_SECONDS = 3
# A pod usually has its cgroup within these pauses of its admission. Reconciliation finds any other.
_PAUSES_FOR_CGROUP = (0.02, 0.04, 0.08, 0.16, 0.32)
_PAUSES_FOR_STREAM = [0, 0, 0, *(0.001 * 2**n for n in range(10))]


class DevicePluginFrontend(Frontend):
    """When it does not serve, it still follows the kubelet, so that its earlier allocations end."""

    def __init__(
        self,
        settings: DeliverySettings,
        manager: ResourceManager,
        api: NodePods | None,
        metrics: KubeletMetrics,
        tasks: TaskRunner,
        clock: Callable[[], float],
        *,
        serves: bool,
    ) -> None:
        self.needs_cgroups = self._serves = serves
        self.server = DevicePluginServer(settings.plugins_dir, self.new_servicer)
        self._cdi_dir, self._manager, self._metrics, self._clock = settings.cdi_dir, manager, metrics, clock
        self._conditions = manager.conditions
        self._checkpoint_file = device_checkpoint_file(settings.plugins_dir)
        self._delivery = Delivery(settings, clock)
        self._promises = Promises(clock)
        self._slices = Slices(
            manager,
            SliceSpecs(settings.cdi_dir, self._delivery, manager.edits),
            self._promises,
            KubeletManagerState(settings.kubelet_dir),
            self._checkpoint_file.path,
            settings.log_root,
        )
        self._whole_specs, self._gates = WholeSpecs(settings, self._delivery), Gates(settings)
        grace = 0 if manager.state.boot_id == manager.boot_id else manager.reboot_grace
        self._conflicts = ConflictDetector(settings, clock, api, tasks, manager.state, grace)
        self.server.subscribers.append(self._remember_whole_list)

        self._checkpoint: DeviceCheckpoint | None = None
        self._foreign_ids: list[tuple[PodUid, str, str]] = []
        self._conflict: Conflict | None = None
        started = (found.pod for found in manager.state.all_allocations() if found.boot_id == manager.boot_id)
        self._tracker = HolderTracker(api, clock, started)
        self._whole_snapshot = WholeGpuSnapshot()
        self._api = api
        self._whole_servicer: WholeServicer | None = None
        self._promised = asyncio.Event()
        self._surveyed: Machine | None = None
        self._listed_from: tuple[object, ...] = ()
        self._refreshed_at = self._repair_due = clock()

    async def run(self) -> None:
        if self._serves:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._record_promised_gpus())
                await self.server.run()

    async def _record_promised_gpus(self) -> None:
        """Without this, a GPU that was given whole would stay in the slice lists for up to a second."""
        while await self._promised.wait():
            self._promised.clear()
            for pause in _PAUSES_FOR_CGROUP:
                await asyncio.sleep(pause)
                if self._promises.are_open:
                    await self._manager.call(self._sync_with_kubelet)
                if not self._promises.are_open or self._promised.is_set():
                    break

    def _sync_with_kubelet(self) -> None:
        # The next reconciliation meets the same error, and reports it.
        with contextlib.suppress(NearfitError, OSError):
            self._checkpoint, pods = self._checkpoint_file.read(), self._manager.pods()
            self.publish(self._manager.sync(pods), pods)

    def not_ready(self) -> list[str]:
        return self.server.not_ready()

    def obstacles(self) -> list[str]:
        return self._conditions.of("device checkpoint", "cgroups", "mounts") if self._serves else []

    def new_servicer(self, resource: str) -> Servicer:
        if resource == names.WHOLE_GPU:
            self._whole_servicer = WholeServicer(
                self._metrics,
                lambda: self._whole_snapshot,
                self._promises,
                self._promised.set,
                self._api,
                self._clock,
            )
            return self._whole_servicer
        return CountedServicer(resource, self._metrics, partial(self._before_start, resource))

    async def _before_start(self, resource: str, ids: frozenset[str]) -> None:
        """A GPU leaves the kubelet's list before its first slice starts, unless the kubelet stops reading."""
        await self._manager.call(lambda: self.prepare(resource, ids))
        whole = self._whole_servicer
        for pause in _PAUSES_FOR_STREAM:
            latest = self.server.device_lists.get(names.WHOLE_GPU)
            if (
                not (whole and whole.watchers and latest)
                or latest.contested
                or latest.withdrawn.isdisjoint(whole.sent)
            ):
                return
            await asyncio.sleep(pause)

    def prepare(self, resource: str, ids: frozenset[str]) -> None:
        """Returns once the container that holds these device IDs can start on its allocation."""
        checkpoint = self._checkpoint_file.read()
        holders = checkpoint.holders(resource, ids) if checkpoint else []
        pods = self._manager.pods()
        if holders and not any(pod in pods.cgroups for pod, _ in holders):
            pods = self._manager.pods(afresh=True)
        if not (starting := [(pod, container) for pod, container in holders if pod in pods.cgroups]):
            raise UnknownDevices(
                f"no live pod holds exactly these {len(ids)} IDs of {resource} in "
                f"{self._checkpoint_file.path}. Check that --kubelet-dir and --cgroup-root are the host's."
            )
        self._checkpoint = checkpoint
        self._slices.prepare(self._with_devices(replace(pods, starting=starting)))

    def refresh(self, pods: PodSnapshot | None) -> None:
        self._refreshed_at, self._checkpoint = self._clock(), None
        with self._conditions.noting("device checkpoint"):
            self._checkpoint = self._checkpoint_file.read()
        self._foreign_ids = list(self._with_devices(pods).foreign_ids()) if pods else []
        self._tracker.update(self._checkpoint, pods.cgroups if pods else None)
        if not self._serves:
            return
        with self._conditions.noting("conflicts"):
            self._conflict = self._conflicts.find(self._manager.hardware, self._checkpoint)
        if self._is_repair_due() or self._manager.hardware is not self._surveyed:
            with self._conditions.noting("whole GPUs"):
                self._survey()

    def cordon_reason(self, gpu: Gpu, state: NodeState) -> str:
        return cordon_reason(gpu, state, self._conflict, self._foreign_ids)

    def sync(self, transaction: Transaction, pods: PodSnapshot) -> None:
        pods = self._with_devices(pods)
        self._foreign_ids = list(pods.foreign_ids())
        self._tracker.update(self._checkpoint, pods.cgroups)
        self._slices.sync(transaction, pods)
        self._gates.sync(transaction, pods, self._whole_specs.obstacle)
        self._promises.follow(self._manager.state, self._tracker.holders)
        transaction.set_whole_contested(self._is_contested())

    def admit(self, transaction: Transaction, pods: PodSnapshot) -> None:
        transaction.set_promised(self._promises.promised(transaction.state, self._tracker.holders))
        self._slices.admit(transaction, self._with_devices(pods))

    def deliver(self, before: NodeState, state: NodeState, pods: PodSnapshot) -> None:
        pods = self._with_devices(pods)
        self._promises.follow(state, self._tracker.holders)
        if self._serves and self._listed_from and state.of(SLICES) is not before.of(SLICES):
            self._withdraw(state, pods)
        self._slices.deliver(before, state, pods)
        if state.of(WHOLE_GPUS) is not before.of(WHOLE_GPUS):
            if self._surveyed:
                with self._conditions.noting("whole GPUs"):
                    self._define_whole_gpus()
            with self._conditions.noting("repair"):
                self._gates.open(state, pods)

    def publish(self, state: NodeState, pods: PodSnapshot | None) -> None:
        if not self._serves:
            return
        kubelet_pods, defined = self._with_devices(pods) if pods else None, self._whole_specs.defined
        if self._is_repair_due():
            self._repair_due = self._clock() + _REPAIR_SECONDS
            self._repair(state, kubelet_pods)
        self._conditions.set("whole GPU specs", defined.warnings)
        self._whole_snapshot = WholeGpuSnapshot.of(state, kubelet_pods, defined, self._refreshed_at)
        self._publish_lists()

    def _publish_lists(self) -> None:
        state, holders = self._manager.state, self._tracker.holders
        if (inputs := (state, holders, self._conflict)) != self._listed_from:
            self.server.publish(device_lists_for(state, holders, whole_contested=self._is_contested()))
            self._listed_from = inputs

    def _withdraw(self, state: NodeState, pods: KubeletPods) -> None:
        """Takes what new slices use out of the other resources' lists, without waiting to reconcile."""
        lists = self.server.device_lists
        if (before := lists.get(names.WHOLE_GPU)) and not before.items.keys().isdisjoint(state.sliced):
            whole = whole_list(state, self._tracker.holders, contested=self._is_contested())
            self.server.publish({**lists, names.WHOLE_GPU: whole})
            self._listed_from = (None,)
        starting = (pods.devices(pod)[container].ids for pod, container in pods.starting)
        if any(map(asks_for_percent_alone, starting)):
            self._manager.submit(self._publish_lists)

    def _with_devices(self, pods: PodSnapshot) -> KubeletPods:
        return KubeletPods.of(pods, self._checkpoint)

    def _is_repair_due(self) -> bool:
        return self._refreshed_at >= self._repair_due

    def _is_contested(self) -> bool:
        return bool(self._conflict and self._conflict.takes_whole)

    def _remember_whole_list(self, lists: Mapping[str, DeviceList]) -> None:
        if (ours := lists.get(names.WHOLE_GPU)) and not ours.contested:
            self._conflicts.own_lists.add(frozenset(id_ for id_, item in ours.items.items() if item.healthy))

    def _survey(self) -> None:
        self._surveyed = self._manager.hardware
        findings = self._delivery.refresh(self._surveyed).findings()
        self._conditions.set("toolkit", (found.text for found in findings))
        self._define_whole_gpus()

    def _define_whole_gpus(self) -> None:
        state = self._manager.state
        held = state.held_whole | self._tracker.holders.whole_ids()
        self._whole_specs.define(self._manager.hardware, state, held, contested=self._is_contested())

    def _repair(self, state: NodeState, pods: KubeletPods | None) -> None:
        with self._conditions.noting("mounts"):
            require_writable(self._cdi_dir, "--cdi-dir")
            if pods:
                require_writable(Path(self._manager.cgroups.top().path), "--cgroup-root")
        with self._conditions.noting("repair"):
            if pods:
                self._delivery.forget_all_but(pods.cgroups)
                self._gates.open(state, pods)
                self._slices.repair(state, pods)
