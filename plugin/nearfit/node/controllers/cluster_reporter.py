"""What the node does on the API server, if it has one: events, labels, books and evictions."""

from collections.abc import Callable

from nearfit.config.node import NodeSettings
from nearfit.kube.actions import Event
from nearfit.kube.events import EventRecorder
from nearfit.kube.pods import NodePods
from nearfit.model.labels import node_labels
from nearfit.model.state import NodeState
from nearfit.model.units import PodUid
from nearfit.node.controllers.node_publisher import NodePublisher
from nearfit.node.controllers.pending_pods import Leaving, PendingPodEvictor
from nearfit.node.controllers.state_events import StateEvents


class ClusterReporter:
    def __init__(self, settings: NodeSettings, api: NodePods | None, state: Callable[[], NodeState]) -> None:
        timeout = settings.placement_timeout
        self._api = api
        self.leaving = Leaving()
        self._outbox = EventRecorder(api) if api else None
        self._labels, self._publishes = (
            settings.node_labels,
            settings.publish_books and settings.serves_devices,
        )
        self._node = (
            NodePublisher(api.server, api.node_name) if api and (self._labels or self._publishes) else None
        )
        self._timeouts = PendingPodEvictor(timeout, state, api, self.leaving) if api and timeout else None
        self._news = StateEvents(state(), self._post)
        self._labelled: object = None

    def start(self) -> None:
        for part in (self._api, self._outbox, self._node, self._timeouts):
            if part:
                part.start()

    def on_state(self, state: NodeState) -> None:
        """On the keeper's thread, so it only queues."""
        self._news.tell(state)
        if self._node and self._publishes:
            self._node.publish(state)
        if self._node and self._labels and state.machine is not self._labelled:
            self._labelled = state.machine
            self._node.label(node_labels(state.machine))

    def troubles(self) -> list[str]:
        return [part.trouble for part in (self._node, self._timeouts) if part]

    def _post(self, pod: PodUid | None, event: Event) -> None:
        if self._outbox:
            self._outbox.post(pod, event)
