"""The names of pods and containers, by UID and by container ID."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from nearfit.model.units import PodUid


class PodName(NamedTuple):
    namespace: str = ""
    name: str = ""


@dataclass(frozen=True, slots=True)
class Names:
    pods: Mapping[PodUid, PodName]
    containers: Mapping[str, tuple[PodUid, str]]
    """The pod and the container's name, by container ID."""
    cut: Mapping[PodUid, list[tuple[str, str]]] = field(default_factory=dict)
    """For log links that were too long for the whole ID: each pod's ID prefixes, with their containers."""

    def container(self, id_: str | None, pod: PodUid | None) -> tuple[PodUid, str] | None:
        if found := self.containers.get(id_ or ""):
            return found
        if not id_ or not pod:
            return None
        matches = {name for start, name in self.cut.get(pod, ()) if id_.startswith(start)}
        return (pod, matches.pop()) if len(matches) == 1 else None
