"""Events about one node and its pods."""

from functools import partial

from nearfit.kube.events import Event, EventRecorder
from nearfit.kube.objects import ObjectRef
from nearfit.kube.pods import NodePods
from nearfit.model.units import PodUid


class NodeEvents:
    def __init__(self, api: NodePods, recorder: EventRecorder) -> None:
        self._api, self._recorder = api, recorder

    def on_node(self, event: Event) -> None:
        self.on_object(ObjectRef.node(self._api.node_name), event)

    def on_pod(self, uid: PodUid, event: Event) -> None:
        """The pod is looked up when the event is posted, because the kubelet may hear of it before we do."""
        self._recorder.record(partial(self._api.reference, uid), event, self._api.node_name)

    def on_object(self, about: ObjectRef, event: Event) -> None:
        self._recorder.record(about, event, self._api.node_name)
