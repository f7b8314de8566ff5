"""Finds pods' cgroups and pins their memory, on cgroup v1 and v2, under systemd or cgroupfs."""

import errno
import mmap
import os
import re
from collections.abc import Set
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from cgroupspy.controllers import CpuSetController, MemoryController
from cgroupspy.interfaces import BaseFileInterface, CommaDashSetFile
from cgroupspy.nodes import Node

from nearfit.host.cgroup_names import container_of, pod_of
from nearfit.host.files import list_names, parse_new_names
from nearfit.model.errors import NearfitError
from nearfit.model.units import NumaId, PodUid, join_ids

_TOP = re.compile(r"(?:.*-)?kubepods(?:\.slice)?")
_QOS_ENDINGS = ("burstable", "besteffort", "burstable.slice", "besteffort.slice")
_DEEPEST_TOP = 4
_PIN_TRIES = 5
_NO_LIMIT = 1 << 62


class _Controller(CpuSetController, MemoryController):  # type: ignore[misc]
    """One cgroup's files. cgroupspy provides `procs`, `mems` and `limit_in_bytes`, and these are the rest."""

    effective_mems = CommaDashSetFile("cpuset.effective_mems", readonly=True)
    mems_effective = CommaDashSetFile("cpuset.mems.effective", readonly=True)
    # These two are read as text: IntegerFile fails on "max", and no interface parses numa_stat's rows.
    memory_max = BaseFileInterface("memory.max", readonly=True)
    numa_stat = BaseFileInterface("memory.numa_stat", readonly=True)

    def get_property(self, filename: str) -> str:
        """cgroupspy's buffered text reader takes twice as long, and we read some 40 files a second."""
        with open(self.filepath(filename), "rb", buffering=0) as file:
            return file.readall().decode().strip()


class PodCgroup(NamedTuple):
    root: str
    below: str
    """The pod's path within each hierarchy."""
    v1: bool

    @property
    def path(self) -> str:
        return self._in("cpuset")

    @property
    def parent(self) -> "PodCgroup":
        return self._replace(below=os.path.dirname(self.below))

    @property
    def unit(self) -> str | None:
        """The systemd unit that owns its cpuset. On v1, systemd leaves cpusets alone."""
        return os.path.basename(self.below) if self.below.endswith(".slice") and not self.v1 else None

    def _in(self, controller: str) -> str:
        return f"{self.root}/{controller}/{self.below}" if self.v1 else f"{self.root}/{self.below}"

    def child(self, name: str) -> "PodCgroup":
        return self._replace(below=f"{self.below}/{name}")

    def pids(self) -> list[int]:
        """Returns the processes of the whole subtree, except those outside nearfit's PID namespace."""
        return [pid for directory in _tree(self.path) for pid in _read(directory, "procs") or () if pid]

    def write(self, controller: str, name: str, value: str) -> None:
        """Sets a QRM knob, whose file and value may be any that the administrator allows."""
        # cgroupspy's writer does not suit these. It tries to create a missing file, which the kernel
        # reports as "Permission denied", encodes by the locale, and repeats a write that has failed.
        file = os.open(f"{self._in(controller)}/{name}", os.O_WRONLY | os.O_TRUNC)
        try:
            os.write(file, value.encode())
        finally:
            os.close(file)

    def is_empty(self) -> bool:
        return not _has_processes(self.path)

    def running(self) -> list[str]:
        """Returns the names of the containers' cgroups that have processes, including the sandbox's."""
        names = filter(container_of, list_names(self.path))
        return [name for name in names if _has_processes(f"{self.path}/{name}")]

    def memory_limit(self) -> int | None:
        if self.v1:
            limit = _read(self._in("memory"), "limit_in_bytes")
        else:
            text = _read(self._in("memory"), "memory_max")
            limit = int(text) if text and text.isdigit() else None
        return limit if limit is not None and limit < _NO_LIMIT else None

    def pages(self) -> dict[NumaId, int]:
        """Returns the bytes of anonymous and file pages on each NUMA node, if the kernel reports them."""
        # v1 counts pages, and v2 bytes.
        rows, unit = (("hierarchical_total=",), mmap.PAGESIZE) if self.v1 else (("anon ", "file "), 1)
        found: dict[NumaId, int] = {}
        for line in (_read(self._in("memory"), "numa_stat") or "").splitlines():
            for node, count in re.findall(r" N([0-9]+)=([0-9]+)", line) if line.startswith(rows) else ():
                found[NumaId(int(node))] = found.get(NumaId(int(node)), 0) + int(count) * unit
        return found

    def mems(self) -> frozenset[int]:
        """Returns cpuset.mems, which is empty if the cgroup inherits its parent's nodes."""
        return _mems(self.path)

    def forbidden(self, nodes: Set[NumaId]) -> frozenset[NumaId]:
        """Returns those of `nodes` that the cgroup cannot use.

        A node with no memory is always one of them.
        """
        allowed = _read(self.path, "effective_mems" if self.v1 else "mems_effective")
        if allowed is None:
            return self.parent.forbidden(nodes) if self.below else frozenset()
        return frozenset(nodes).difference(allowed)

    def pin(self, nodes: Set[NumaId]) -> bool:
        """Confines the pod's memory to these NUMA nodes and verifies that.

        Returns True if it had to write.
        """
        if self.is_pinned(nodes):
            return False
        try:
            if self.v1:
                self._pin_tree(nodes)
            else:
                _controller(self.path).mems = nodes
        except OSError as error:
            raise NearfitError(
                f"cannot pin {self.path} to NUMA node {join_ids(nodes)}: {error.strerror}. Check that "
                "--cgroup-root is the host's and writable, and that the pods' cpuset allows that node."
            ) from None
        if not self.is_pinned(nodes):
            raise NearfitError(
                f"{self.path} did not take the pin to NUMA node {join_ids(nodes)}. "
                "Check that the cpuset.mems of the cgroups above it allow that node."
            )
        return True

    def is_pinned(self, nodes: Set[NumaId]) -> bool:
        if _mems(self.path) != nodes:
            return False
        # cgroup v2 accepts nodes that a parent forbids and then ignores them, so the effective set must match
        # too.
        effective = _read(self.path, "mems_effective")
        return effective is None or effective == nodes

    def _pin_tree(self, nodes: Set[NumaId]) -> None:
        """Widens from the top down, then narrows from the bottom up.

        On cgroup v1, a child's nodes must stay within its parent's after every write.
        """
        for tries_left in reversed(range(_PIN_TRIES)):
            tree = _tree(self.path) or [self.path]
            try:
                for directory in tree:
                    if not nodes <= (now := _mems(directory)):
                        _controller(directory).mems = now | nodes
                for directory in reversed(tree):
                    if _mems(directory) != nodes:
                        _controller(directory).mems = nodes
                return
            except OSError as error:
                # The runtime made or removed a container's cgroup meanwhile.
                if error.errno not in (errno.EBUSY, errno.ENOENT, errno.ENODEV) or not tries_left:
                    raise


def _tree(top: str) -> list[str]:
    """Lists a cgroup and its descendants, with parents before their children."""
    return [directory for directory, _, _ in os.walk(top)]


def _has_processes(top: str) -> bool:
    return any(_read(directory, "procs") for directory in _tree(top))


def _controller(directory: str) -> _Controller:
    # A node without a parent takes its name as its path, so cgroupspy never scans the tree.
    return _Controller(Node(os.fsencode(directory)))


def _mems(directory: str) -> frozenset[int]:
    return frozenset(_read(directory, "mems") or ())


def _read(directory: str, interface: str) -> Any:
    """Returns None if the cgroup has been removed, or does not have or support the file."""
    try:
        return getattr(_controller(directory), interface)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENODEV, errno.EOPNOTSUPP):
            return None
        path = os.fsdecode(error.filename or directory)
        raise NearfitError(f"cannot read {path}: {error.strerror}. Run as root.") from None
    except ValueError as error:
        raise NearfitError(f"cannot parse a file in {directory}: {error}. Check --cgroup-root.") from None


class Cgroups:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._tops: list[str] = []
        self._v1 = False
        self._listing: dict[str, list[str]] = {}
        self._by_name: dict[str, dict[str, tuple[PodUid, PodCgroup] | None]] = {}
        self._pods: dict[PodUid, PodCgroup] = {}

    def pods(self, *, afresh: bool = False) -> dict[PodUid, PodCgroup]:
        """Returns each pod's cgroup.

        It raises an error if the kubelet's cgroup is not visible, because an empty result would release every
        allocation.
        """
        try:
            if afresh or not self._tops or not all(os.path.isdir(self._path(top)) for top in self._tops):
                self._find_tops()
            return self._list_pods()
        except OSError as error:
            raise NearfitError(f"cannot list the pods' cgroups: {error}. Run as root.") from None

    def top(self) -> PodCgroup:
        """Returns the cgroup above all the kubelet's pods.

        A change of cgroup driver can leave an empty one behind, so the one with the most pods is chosen.
        """
        pods = (self._pods if self._tops else self.pods()).values()
        below = self._tops[0]
        if len(self._tops) > 1:
            below = max(self._tops, key=lambda top: sum(pod.below.startswith(f"{top}/") for pod in pods))
        return PodCgroup(str(self._root), below, self._v1)

    def _path(self, below: str) -> str:
        return PodCgroup(str(self._root), below, self._v1).path

    def _find_tops(self) -> None:
        self._v1 = not (self._root / "cgroup.controllers").exists() and (self._root / "cpuset").is_dir()
        self._tops, level = [], [""]
        for _ in range(_DEEPEST_TOP):
            level = [os.path.join(above, name) for above in level for name in self._children(above)]
            self._tops += [below for below in level if _TOP.fullmatch(os.path.basename(below))]
            # A cluster nested in a container has pods of its own, which are not this kubelet's.
            level = [b for b in level if b not in self._tops and not container_of(os.path.basename(b))]
        if not self._tops:
            raise NearfitError(
                f"no kubepods cgroup under {self._root}. Point --cgroup-root at the host's cgroups, "
                "and check that the kubelet has started."
            )

    def _children(self, below: str) -> list[str]:
        try:
            with os.scandir(self._path(below)) as entries:
                return [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
        except FileNotFoundError:
            return []

    def _list_pods(self) -> dict[PodUid, PodCgroup]:
        """Returns the same object until a listing changes, so that callers can compare results cheaply."""
        listing, parents = {}, list(self._tops)
        while parents:
            parent = parents.pop()
            listing[parent] = names = list_names(self._path(parent))
            if parent in self._tops:
                parents += [f"{parent}/{name}" for name in names if name.endswith(_QOS_ENDINGS)]
        if listing != self._listing:
            self._listing, known = listing, self._by_name
            self._by_name = {
                parent: parse_new_names(names, known.get(parent, {}), partial(self._pod, parent))
                for parent, names in listing.items()
            }
            self._pods = dict(filter(None, chain.from_iterable(map(dict.values, self._by_name.values()))))
        return self._pods

    def _pod(self, parent: str, name: str) -> tuple[PodUid, PodCgroup] | None:
        pod = pod_of(name)
        return (pod, PodCgroup(str(self._root), f"{parent}/{name}", self._v1)) if pod else None
