"""Names for pod UIDs and container IDs, from where the kubelet keeps their logs."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from nearfit.core.units import PodUid
from nearfit.host.files import list_names


class PodName(NamedTuple):
    namespace: str = ""
    name: str = ""


@dataclass(frozen=True, slots=True)
class Names:
    pods: Mapping[PodUid, PodName]
    containers: Mapping[str, tuple[PodUid, str]]
    """By container ID."""


def read_names(log_root: Path) -> Names:
    """Empty where the logs cannot be read: names are a nicety, and UIDs still identify everything."""
    pods, containers = {}, {}
    try:
        directories, links = list_names(log_root / "pods"), list_names(log_root / "containers")
    except OSError:
        directories = links = []
    for directory in directories:
        if pod := _parse_pod(directory):
            pods[pod[0]] = pod[1]
    for link in links:
        # POD_NAMESPACE_CONTAINER-ID.log points at .../NAMESPACE_POD_UID/CONTAINER/RESTART.log
        try:
            *_, directory, container, _ = os.readlink(f"{log_root}/containers/{link}").split("/")
        except (OSError, ValueError):
            continue
        if pod := _parse_pod(directory):
            pods[pod[0]] = pod[1]
            containers[link.removesuffix(".log").rpartition("-")[2]] = (pod[0], _text(container))
    return Names(pods, containers)


def _parse_pod(directory: str) -> tuple[PodUid, PodName] | None:
    match _text(directory).split("_"):
        case [namespace, name, uid]:
            return PodUid(uid), PodName(namespace, name)
    return None


def _text(file_name: str) -> str:
    return os.fsencode(file_name).decode(errors="replace")
