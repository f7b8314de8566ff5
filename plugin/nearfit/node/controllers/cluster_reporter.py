"""What the node does on the API server, if it has one: events, labels, books and evictions."""

from collections.abc import Callable

from nearfit.config.settings import Settings
from nearfit.kube.actions import Event
from nearfit.kube.events import Outbox
from nearfit.kube.pods import NodePods
from nearfit.model.labels import node_labels
from nearfit.model.state import Books
from nearfit.model.units import PodUid
from nearfit.node.controllers.node_publisher import OwnNode
from nearfit.node.controllers.pending_pods import Leaving, Timeouts
from nearfit.node.controllers.state_events import News


class Manners:
    def __init__(self, settings: Settings, api: NodePods | None, books: Callable[[], Books]) -> None:
        timeout = settings.placement_timeout
        self._api = api
        self.leaving = Leaving()
        self._outbox = Outbox(api) if api else None
        self._labels, self._publishes = (
            settings.node_labels,
            settings.publish_books and settings.serves_devices,
        )
        self._node = OwnNode(api.server, api.node_name) if api and (self._labels or self._publishes) else None
        self._timeouts = Timeouts(timeout, books, api, self.leaving) if api and timeout else None
        self._news = News(books(), self._post)
        self._labelled: object = None

    def start(self) -> None:
        for part in (self._api, self._outbox, self._node, self._timeouts):
            if part:
                part.start()

    def on_books(self, books: Books) -> None:
        """On the keeper's thread, so it only queues."""
        self._news.tell(books)
        if self._node and self._publishes:
            self._node.publish(books)
        if self._node and self._labels and books.machine is not self._labelled:
            self._labelled = books.machine
            self._node.label(node_labels(books.machine))

    def troubles(self) -> list[str]:
        return [part.trouble for part in (self._node, self._timeouts) if part]

    def _post(self, pod: PodUid | None, event: Event) -> None:
        if self._outbox:
            self._outbox.post(pod, event)
