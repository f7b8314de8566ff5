"""Finds the pod and the container in a cgroup's name, under any cgroup driver and runtime."""

import re
from typing import NamedTuple

from nearfit.model.units import PodUid

# A static pod's UID is a hash with no dashes. systemd writes the others with underscores.
_UID = r"[0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}|[0-9a-f]{32}"
_POD = re.compile(rf"(?:.*-)?pod({_UID})(?:\.slice)?")
_CONTAINER = re.compile(r"(?:(.*)-)?([0-9a-f]{64})(?:\.scope)?")


class Owner(NamedTuple):
    pod: PodUid | None = None
    container_id: str | None = None


def pod_of(name: str) -> PodUid | None:
    match = _POD.fullmatch(name)
    return PodUid(match[1].replace("_", "-")) if match else None


def container_of(name: str) -> str | None:
    match = _CONTAINER.fullmatch(name)
    # The cgroup of conmon, CRI-O's monitor, has the ID of the container that it watches.
    return match[2] if match and not (match[1] or "").endswith("conmon") else None


def owner_of(proc_cgroup: str) -> Owner:
    """Parses /proc/PID/cgroup. If the hierarchies disagree, the most specific answer wins."""
    paths = {line.split(":", 2)[-1] for line in proc_cgroup.splitlines()}
    owners = [_owner_of_path(path) for path in sorted(paths)]
    return max(owners, key=lambda o: (o.pod is not None, o.container_id is not None), default=Owner())


def _owner_of_path(path: str) -> Owner:
    # Only the outermost pod counts, because a workload can give any name to the cgroups below its own.
    names = re.split("[/:]", path)
    pod, below = next(((uid, i + 1) for i, name in enumerate(names) if (uid := pod_of(name))), (None, 0))
    return Owner(pod, next(filter(None, map(container_of, names[below:])), None))
