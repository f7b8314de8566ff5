"""References to objects on the API server."""

from typing import NamedTuple


class ObjectRef(NamedTuple):
    namespace: str
    name: str
    uid: str
    kind: str = "Pod"
    api_version: str = "v1"

    @classmethod
    def node(cls, name: str) -> "ObjectRef":
        # The kubelet also gives a node's name as its UID, and `kubectl describe` looks for that.
        return cls("", name, name, "Node")

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}" if self.namespace else self.name
