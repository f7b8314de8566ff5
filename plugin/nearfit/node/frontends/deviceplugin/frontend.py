"""The device-plugin front end, which ties slices and whole GPUs to the manager."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from nearfit.config.device_plugin import DeliverySettings
from nearfit.host.files import require_writable
from nearfit.kube.pods import NodePods
from nearfit.kubelet.calls import KubeletMetrics
from nearfit.kubelet.device_checkpoint import DeviceCheckpoint, device_checkpoint_file
from nearfit.kubelet.manager_state import KubeletManagerState
from nearfit.model import names
from nearfit.model.allocation import WHOLE_GPUS
from nearfit.model.machine import Gpu, Machine
from nearfit.model.state import NodeState
from nearfit.model.units import PodUid
from nearfit.node.delivery import Delivery
from nearfit.node.frontends.deviceplugin.conflicts import Conflict, ConflictDetector
from nearfit.node.frontends.deviceplugin.cordons import cordon_reason
from nearfit.node.frontends.deviceplugin.device_lists import Holders, device_lists_for
from nearfit.node.frontends.deviceplugin.gates import Gates
from nearfit.node.frontends.deviceplugin.kubelet_pods import KubeletPods
from nearfit.node.frontends.deviceplugin.server import DevicePluginServer
from nearfit.node.frontends.deviceplugin.servicers import (
    CountedServicer,
    Servicer,
    UnknownDevices,
    WholeServicer,
)
from nearfit.node.frontends.deviceplugin.slice_specs import SliceSpecs
from nearfit.node.frontends.deviceplugin.slices import Slices
from nearfit.node.frontends.deviceplugin.whole_admission import WholeGpuSnapshot
from nearfit.node.frontends.deviceplugin.whole_specs import WholeSpecs
from nearfit.node.manager.manager import ResourceManager
from nearfit.node.manager.pod_snapshot import PodSnapshot
from nearfit.node.manager.protocols import Frontend
from nearfit.node.manager.transaction import Transaction
from nearfit.runtime.tasks import TaskRunner

_REPAIR_SECONDS = 3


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
        self._slices = Slices(
            manager,
            SliceSpecs(settings.cdi_dir, self._delivery, manager.edits),
            KubeletManagerState(settings.kubelet_dir),
            self._checkpoint_file.path,
            settings.log_root,
        )
        self._whole_specs, self._gates = WholeSpecs(settings, self._delivery), Gates(settings)
        self._conflicts = ConflictDetector(settings, clock, api, tasks)

        self._checkpoint: DeviceCheckpoint | None = None
        self._foreign_ids: list[tuple[PodUid, str, str]] = []
        self._conflict: Conflict | None = None
        self._holders = Holders()
        self._whole_snapshot = WholeGpuSnapshot()
        self._surveyed: Machine | None = None
        self._listed_from: tuple[object, ...] = ()
        self._refreshed_at = self._repair_due = clock()

    async def run(self) -> None:
        if self._serves:
            await self.server.run()

    def not_ready(self) -> list[str]:
        return self.server.not_ready()

    def obstacles(self) -> list[str]:
        return self._conditions.of("device checkpoint", "cgroups", "mounts") if self._serves else []

    def new_servicer(self, resource: str) -> Servicer:
        if resource == names.WHOLE_GPU:
            return WholeServicer(self._metrics, lambda: self._whole_snapshot, self._clock)
        return CountedServicer(
            resource, self._metrics, lambda ids: self._manager.call(lambda: self.prepare(resource, ids))
        )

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
        self._holders = self._holders.updated(self._checkpoint, pods.cgroups if pods else None)
        if not self._serves:
            return
        with self._conditions.noting("conflicts"):
            self._conflict = self._find_conflict()
        if self._is_repair_due() or self._manager.hardware is not self._surveyed:
            with self._conditions.noting("whole GPUs"):
                self._survey()

    def cordon_reason(self, gpu: Gpu, state: NodeState) -> str:
        return cordon_reason(gpu, state, self._conflict, self._foreign_ids)

    def sync(self, transaction: Transaction, pods: PodSnapshot) -> None:
        pods = self._with_devices(pods)
        self._foreign_ids = list(pods.foreign_ids())
        self._slices.sync(transaction, pods)
        self._gates.sync(transaction, pods, self._whole_specs.obstacle)

    def admit(self, transaction: Transaction, pods: PodSnapshot) -> None:
        self._slices.admit(transaction, self._with_devices(pods))

    def deliver(self, before: NodeState, state: NodeState, pods: PodSnapshot) -> None:
        pods = self._with_devices(pods)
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
        if (inputs := (state, self._holders, self._conflict)) != self._listed_from:
            self.server.publish(device_lists_for(state, self._holders, whole_contested=self._is_contested()))
            self._listed_from = inputs

    def _with_devices(self, pods: PodSnapshot) -> KubeletPods:
        return KubeletPods.of(pods, self._checkpoint)

    def _is_repair_due(self) -> bool:
        return self._refreshed_at >= self._repair_due

    def _is_contested(self) -> bool:
        return bool(self._conflict and self._conflict.takes_whole)

    def _find_conflict(self) -> Conflict | None:
        ours = self.server.device_lists.get(names.WHOLE_GPU)
        listed = ours.items.keys() if ours and not ours.contested else set[str]()
        # At our start, the kubelet still has the list that the last instance sent.
        held = set[str]() if self._listed_from else self._manager.state.held_whole
        return self._conflicts.find(self._manager.hardware, self._checkpoint, listed | held)

    def _survey(self) -> None:
        self._surveyed = self._manager.hardware
        findings = self._delivery.refresh(self._surveyed).findings()
        self._conditions.set("toolkit", (found.text for found in findings))
        self._define_whole_gpus()

    def _define_whole_gpus(self) -> None:
        state = self._manager.state
        held = state.held_whole | self._holders.whole_ids()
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
