"""The node's parts, put together. A new front end, enforcer or controller is added here."""

import time
from collections.abc import Callable, Mapping

from prometheus_client import CollectorRegistry

from nearfit.config.knobs import KnobRule
from nearfit.config.node import NodeSettings
from nearfit.exporter.usage import fresh_for
from nearfit.host.gpus import GpuSource
from nearfit.kube.events import EventRecorder
from nearfit.kube.node_events import NodeEvents
from nearfit.kube.pods import NodePods
from nearfit.kubelet.calls import KubeletMetrics
from nearfit.node.controllers.cordons import Cordons
from nearfit.node.controllers.node_publisher import NodePublisher
from nearfit.node.controllers.node_status import NodeStatus
from nearfit.node.controllers.node_watch import NodeWatch
from nearfit.node.controllers.pending_pods import PendingPodEvictor
from nearfit.node.controllers.state_events import StateEvents
from nearfit.node.enforcers.cpuset import CpusetPins
from nearfit.node.enforcers.driver_cap import DriverCap
from nearfit.node.enforcers.mps import Mps
from nearfit.node.enforcers.watchdog import Watchdog
from nearfit.node.frontends.deviceplugin.frontend import DevicePluginFrontend
from nearfit.node.frontends.qrm.reconciler import QrmReconciler
from nearfit.node.manager.manager import ResourceManager
from nearfit.runtime.tasks import TaskRunner


class Node:
    """Making one starts no thread and writes nothing."""

    def __init__(
        self,
        settings: NodeSettings,
        manager: ResourceManager,
        source: GpuSource,
        api: NodePods | None,
        knobs: Mapping[str, KnobRule],
        tasks: TaskRunner,
        registry: CollectorRegistry | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.manager = manager
        self._settings, self._api, self._knobs = settings, api, knobs
        self._tasks, self._registry, self._clock = tasks, registry, clock
        self._metrics = KubeletMetrics(registry)
        self._api_tasks: list[Callable[[TaskRunner], None]] = []

        self.device_plugin = DevicePluginFrontend(
            settings, manager, api, self._metrics, tasks, clock, serves=settings.serves_devices
        )
        self.qrm_reconciler = QrmReconciler(settings.qrm_residual_grace, knobs, clock)
        manager.frontends += [self.device_plugin, self.qrm_reconciler]

        events = self._add_controllers(api) if api else None
        manager.observers.insert(0, StateEvents(manager.state, events))

        self.watchdog = Watchdog(settings, fresh_for(settings.sample_interval), api, events, registry)
        manager.enforcers += [
            CpusetPins(settings, manager.conditions, clock),
            DriverCap(settings, source),
            self.watchdog,
        ]
        if settings.mps_pipe_dir:
            manager.enforcers.append(Mps(settings.mps_pipe_dir, settings.mps_shm_dir))

    def _add_controllers(self, api: NodePods) -> NodeEvents:
        settings, recorder = self._settings, EventRecorder(api.server, self._registry)
        events = NodeEvents(api, recorder)
        self._api_tasks += [api.start, recorder.start]
        if settings.node_labels or settings.serves_devices:
            self._add_node_controllers(NodeWatch(api.server, api.node_name), events)
        if timeout := settings.placement_timeout:
            pending = PendingPodEvictor(timeout, self.manager, api, events, self._registry)
            self.manager.observers.append(pending)
            self._api_tasks.append(pending.evictor.start)
        return events

    def _add_node_controllers(self, watch: NodeWatch, events: NodeEvents) -> None:
        settings, manager = self._settings, self.manager
        manager.observers.append(watch)
        self._api_tasks.append(watch.start)
        if settings.serves_devices:
            manager.observers.append(Cordons(watch, manager, events))
        annotation = settings.publish_books and settings.serves_devices
        if settings.node_labels or annotation:
            publisher = NodePublisher(watch, labels=settings.node_labels, annotation=annotation)
            manager.observers.append(publisher)
            self._api_tasks.append(publisher.start)
        if settings.node_status and settings.serves_devices:
            status = NodeStatus(watch, lambda: manager.hardware, self._clock)
            manager.observers.append(status)
            self.device_plugin.server.subscribers.append(status.allocatable.on_device_lists)
            self._api_tasks.append(status.start)

    def start(self) -> None:
        """Reconciles once, and starts the enforcers. The front ends then only need their event loop."""
        self.manager.reconcile()
        if "qrm" in self._settings.apis:
            self._add_qrm()
        for enforcer in self.manager.enforcers:
            enforcer.start(self._tasks)

    def _add_qrm(self) -> None:
        """It comes after the first reconciliation, because it may import Katalyst's state and store that."""
        # Most nodes do not serve QRM, and are spared the memory of its gRPC stubs.
        from nearfit.node.enforcers.qrm_memory import QrmMemory
        from nearfit.node.frontends.qrm.frontend import QrmFrontend

        settings, manager = self._settings, self.manager
        pods = self._api if settings.serves_devices else None
        manager.frontends.append(
            QrmFrontend(settings, self._knobs, manager, self.qrm_reconciler, self._metrics, pods)
        )
        manager.enforcers.append(
            QrmMemory(settings, lambda: manager.state, manager.conditions, self._registry)
        )

    def connect_to_api_server(self) -> None:
        """Apart from `start`, because importing the API client would hold up the first registration."""
        for start in self._api_tasks:
            start(self._tasks)

    def obstacles(self) -> list[str]:
        """What keeps every new pod from being placed. Any thread may ask."""
        manager, api = self.manager, self._api
        found = [text for frontend in manager.frontends for text in frontend.obstacles()]
        found += manager.conditions.of("checkpoint")
        if self._settings.serves_devices and api and not api.is_current:
            found.append(f"the API server has not listed the node's pods: {api.error or 'not yet'}")
        return found
