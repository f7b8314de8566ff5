"""Finds the names for pod UIDs and container IDs in the kubelet's log directories."""

import contextlib
import os
from pathlib import Path

from nearfit.host.files import Listing, parse_new_names
from nearfit.model.pod_names import Names, PodName
from nearfit.model.units import PodUid

_ID_LENGTH = 64
_SHORTEST_ID = 4

_Target = tuple[PodUid, PodName, str]


class ContainerNameCache:
    """Lists a directory again only when it changes, and follows each link once."""

    def __init__(self, log_root: Path) -> None:
        self._root = log_root
        self._pods, self._containers = Listing(log_root / "pods"), Listing(log_root / "containers")
        self._listing: tuple[list[str], list[str]] | None = None
        self._links: dict[str, _Target] = {}
        self._names = Names({}, {})

    def read(self) -> Names:
        """Returns no names if the logs cannot be read. Callers then use UIDs and IDs."""
        try:
            listing = self._pods.names(), self._containers.names()
        except OSError:
            listing = [], []
        if listing != self._listing:
            self._listing = directories, links = listing
            followed: dict[str, _Target | None] = parse_new_names(links, self._links, self._follow)
            # A link that could not be followed is dropped, so that the next change tries it again.
            self._links = {link: found for link, found in followed.items() if found}
            pods = {uid: name for uid, name, _ in self._links.values()}
            pods.update(filter(None, map(_parse_pod, directories)))
            containers: dict[str, tuple[PodUid, str]] = {}
            cut: dict[PodUid, list[tuple[str, str]]] = {}
            for link, (uid, pod, container) in self._links.items():
                before, _, id_ = _text(link).removesuffix(".log").rpartition("-")
                if len(id_) >= _ID_LENGTH:
                    containers[id_] = uid, container
                elif len(id_) >= _SHORTEST_ID and before == f"{pod.name}_{pod.namespace}_{container}":
                    cut.setdefault(uid, []).append((id_, container))
            self._names = Names(pods, containers, cut)
        return self._names

    def _follow(self, link: str) -> _Target | None:
        """POD_NAMESPACE_CONTAINER-ID.log points at .../NAMESPACE_POD_UID/CONTAINER/RESTART.log."""
        try:
            *_, directory, container, _ = os.readlink(f"{self._root}/containers/{link}").split("/")
        except (OSError, ValueError):
            return None
        pod = _parse_pod(directory)
        return (*pod, _text(container)) if pod else None


def read_names(log_root: Path) -> Names:
    return ContainerNameCache(log_root).read()


def find_pod_name(log_root: Path, uid: str) -> PodName | None:
    with contextlib.suppress(OSError):
        for directory in os.listdir(log_root / "pods"):
            if directory.endswith(uid) and (found := _parse_pod(directory)) and found[0] == uid:
                return found[1]
    return None


def _parse_pod(directory: str) -> tuple[PodUid, PodName] | None:
    match _text(directory).split("_"):
        case [namespace, name, uid]:
            return PodUid(uid), PodName(namespace, name)
    return None


def _text(file_name: str) -> str:
    return os.fsencode(file_name).decode(errors="replace")
