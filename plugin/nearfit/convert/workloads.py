"""Finds pods by their shape, so that any kind of workload is covered."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nearfit.convert import hami
from nearfit.convert.values import Path


@dataclass(frozen=True, slots=True)
class Pod:
    """Where the parts of a pod or a pod template are, or would be."""

    resources: tuple[Path, ...]
    spec: Path | None = None
    annotations: Path = ()
    labels: Path = ()


def maps_in(data: object, at: Path = ()) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Each map, before those inside it. An object's status asks for nothing, so it is left out."""
    if isinstance(data, dict):
        yield at, data
        for key, value in data.items():
            if isinstance(value, dict | list) and not (key == "status" and "kind" in data):
                yield from maps_in(value, (*at, key))
    elif isinstance(data, list):
        for index, value in enumerate(data):
            yield from maps_in(value, (*at, index))


def find_pods(document: object) -> Iterator[Pod]:
    in_pods: set[Path] = set()
    for at, entries in maps_in(document):
        resources = tuple(
            (*at, key, index, "resources")
            for key in ("initContainers", "containers")
            if isinstance(entries.get(key), list)
            for index, container in enumerate(entries[key])
            if isinstance(container, dict)
        )
        in_pods.update(resources)
        if resources and at[-1:] == ("spec",):
            metadata = (*at[:-1], "metadata")
            yield Pod(resources, at, (*metadata, "annotations"), (*metadata, "labels"))
        elif resources:
            yield Pod(resources, at)
        elif at not in in_pods and hami.asks(entries):
            # KServe, Argo Workflows and charts' values hold a container's resources with no pod around them.
            yield Pod((at,))
