"""The one watch of this node's own object, which every controller of that object shares."""

from collections.abc import Callable, Iterable
from operator import attrgetter

from nearfit.kube.client import NODES, ApiServer
from nearfit.kube.informer import Informer
from nearfit.kube.nodes import NodeMarks, read_marks
from nearfit.node.manager.protocols import Observer
from nearfit.runtime.tasks import TaskRunner


class NodeWatch(Observer):
    def __init__(self, server: ApiServer, name: str) -> None:
        self.server, self.name = server, name
        self.subscribers: list[Callable[[NodeMarks | None], None]] = []
        """Each gets the node on the watch's thread whenever it changes, and None if it is deleted."""
        self._informer: Informer[str, NodeMarks] = Informer(
            server,
            NODES,
            read_marks,
            attrgetter("name"),
            field_selector=f"metadata.name={name}",
            on_change=self._on_change,
        )

    def start(self, tasks: TaskRunner) -> None:
        self._informer.start(tasks)

    def warnings(self) -> Iterable[str]:
        if cause := self._informer.error:
            yield (
                f"The Node object cannot be read: {cause}. Until it can, the GPUs' cordons stay as they "
                "are, and what nearfit writes on the node may be out of date."
            )

    def _on_change(self, node: NodeMarks, deleted: bool) -> None:
        for subscriber in self.subscribers:
            subscriber(None if deleted else node)
