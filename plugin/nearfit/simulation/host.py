"""Simulates a host's sysfs, procfs, cgroups and logs in a directory."""

import hashlib
import itertools
import shutil
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

from nearfit.model.units import GIB, parse_id_list


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


class SimulatedHost:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.plugins = root / "kubelet/device-plugins"
        self.cdi = root / "cdi"
        self.state = root / "state"
        self._pids = itertools.count(1000)
        self._processes: dict[str, list[int]] = {}
        for directory in (
            self.plugins,
            root / "sys",
            root / "cgroup/kubepods/burstable",
            root / "log/containers",
        ):
            directory.mkdir(parents=True)
        _write(root / "cgroup/cgroup.controllers", "cpuset memory\n")
        self.new_boot()

    def flags(self) -> dict[str, str]:
        directories = {
            "kubelet-dir": "kubelet",
            "state-dir": "state",
            "cdi-dir": "cdi",
            "sys-root": "sys",
            "proc-root": "proc",
            "cgroup-root": "cgroup",
            "log-root": "log",
        }
        found = {flag: str(self.root / name) for flag, name in directories.items()}
        return found | {"toolkit-cdi-dirs": "", "api-server": "none", "katalyst-state": "none"}

    def new_boot(self) -> None:
        _write(self.root / "proc/sys/kernel/random/boot_id", f"{uuid.uuid4()}\n")

    def add_numa_node(
        self, id_: int, gib: float, cpus: str, distances: Sequence[int], socket: int = 0
    ) -> None:
        for cpu in parse_id_list(cpus):
            _write(self.root / f"sys/devices/system/cpu/cpu{cpu}/topology/physical_package_id", f"{socket}\n")
        directory = self.root / f"sys/devices/system/node/node{id_}"
        _write(directory / "meminfo", f"Node {id_} MemTotal:       {int(gib * GIB) // 1024} kB\n")
        _write(directory / "cpulist", f"{cpus}\n")
        _write(directory / "distance", " ".join(map(str, distances)) + "\n")

    def cgroup(self, pod: str) -> Path:
        return self.root / f"cgroup/kubepods/burstable/pod{pod}"

    def add_pod(self, pod: str, name: str, memory_limit: int | None) -> None:
        _write(self.cgroup(pod) / "cpuset.mems", "\n")
        _write(self.cgroup(pod) / "memory.max", f"{memory_limit or 'max'}\n")
        sandbox = hashlib.sha256(pod.encode()).hexdigest()
        _write(self.cgroup(pod) / sandbox / "cgroup.procs", f"{next(self._pids)}\n")
        (self.root / f"log/pods/default_{name}_{pod}").mkdir(parents=True, exist_ok=True)

    def place_pages(self, pod: str, sizes: Mapping[int, int]) -> None:
        row = "".join(f" N{node}={size}" for node, size in sizes.items())
        _write(self.cgroup(pod) / "memory.numa_stat", f"anon{row}\n")

    def add_process(self, pod: str, name: str, container: str, env: Mapping[str, str]) -> int:
        pid, id_ = next(self._pids), hashlib.sha256(f"{pod}/{container}".encode()).hexdigest()
        self._processes.setdefault(pod, []).append(pid)
        _write(self.cgroup(pod) / id_ / "cgroup.procs", f"{pid}\n")
        link = self.root / "log/containers" / (f"{name}_default_{container}-{id_}"[:251] + ".log")
        link.unlink(missing_ok=True)
        link.symlink_to(f"/var/log/pods/default_{name}_{pod}/{container}/0.log")
        _write(self.root / f"proc/{pid}/cgroup", f"0::/kubepods/burstable/pod{pod}/{id_}\n")
        _write(self.root / f"proc/{pid}/stat", f"{pid} ({env.get('COMMAND', 'python3')}) S{' 0' * 49}\n")
        _write(self.root / f"proc/{pid}/environ", "".join(f"{key}={value}\0" for key, value in env.items()))
        return pid

    def remove_pod(self, pod: str) -> None:
        for pid in self._processes.pop(pod, ()):
            shutil.rmtree(self.root / f"proc/{pid}")
        # The cgroup is renamed first, so that the plugin never sees it partly removed.
        shutil.rmtree(self.cgroup(pod).rename(self.root / f"removed-{pod}"))
