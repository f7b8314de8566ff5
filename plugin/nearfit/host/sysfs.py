"""Reads NUMA nodes, the GPUs on the PCI bus and NVIDIA's kernel module from sysfs."""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from nearfit.host.files import list_names
from nearfit.model.errors import NearfitError
from nearfit.model.machine import NumaNode
from nearfit.model.units import NumaId, parse_id_list


def read_numa_nodes(sys_root: Path) -> tuple[NumaNode, ...]:
    """Returns no nodes on a kernel that was built without NUMA."""
    if not sys_root.is_dir():
        raise NearfitError(f"{sys_root} is not a directory. Point --sys-root at the host's sysfs.")
    top = sys_root / "devices/system/node"
    ids = sorted(NumaId(int(name[4:])) for name in list_names(top) if re.fullmatch("node[0-9]+", name))
    return tuple(_read_node(sys_root, id_, ids) for id_ in ids)


def _read_node(sys_root: Path, id_: NumaId, online: Sequence[NumaId]) -> NumaNode:
    directory = sys_root / f"devices/system/node/node{id_}"
    try:
        total = re.search(r"MemTotal:\s*([0-9]+) kB", (directory / "meminfo").read_text())
        if total is None:
            raise ValueError("meminfo has no MemTotal")
        distance = directory / "distance"
        row = distance.read_text().split() if distance.exists() else []
        return NumaNode(
            id_,
            int(total[1]) * 1024,
            cpus := parse_id_list((directory / "cpulist").read_text()),
            _hugepages(directory / "hugepages"),
            # The columns follow the online nodes in order, whatever their ids.
            distances=dict(zip(online, map(int, row), strict=False)),
            socket=_socket(sys_root, cpus),
        )
    except (OSError, ValueError, NearfitError) as error:
        raise NearfitError(
            f"cannot read {directory}: {error}. Point --sys-root at the host's sysfs."
        ) from None


def _socket(sys_root: Path, cpus: frozenset[int]) -> int:
    """Returns the CPUs' socket, or 0 if sysfs does not say. An offline CPU has no topology directory."""
    for cpu in sorted(cpus):
        with contextlib.suppress(FileNotFoundError):
            return int((sys_root / f"devices/system/cpu/cpu{cpu}/topology/physical_package_id").read_text())
    return 0


def _hugepages(directory: Path) -> int:
    return sum(
        int(size[1]) * 1024 * int((directory / name / "nr_hugepages").read_text())
        for name in list_names(directory)
        if (size := re.fullmatch("hugepages-([0-9]+)kB", name))
    )


def pci_address(bus_id: str) -> str:
    """Converts NVML's bus ID to sysfs's form, which is in lower case and pads the domain to four digits."""
    domain, _, rest = bus_id.lower().partition(":")
    return f"{domain.lstrip('0'):0>4}:{rest}"


def pci_directory(sys_root: Path, bus_id: str) -> Path:
    return sys_root / "bus/pci/devices" / pci_address(bus_id)


def pci_numa_node(sys_root: Path, bus_id: str) -> NumaId | None:
    try:
        node = int((pci_directory(sys_root, bus_id) / "numa_node").read_text())
    except (OSError, ValueError):
        return None
    return NumaId(node) if node >= 0 else None


class PciGpu(NamedTuple):
    address: str
    model: str
    driver: str
    """The name of the bound driver, or an empty string."""
    display: bool
    """Whether it is a VGA controller. Data-centre GPUs are 3D controllers."""
    virtual: bool
    """Whether it is an SR-IOV virtual function."""

    @property
    def passed_through(self) -> bool:
        # Some models have a variant of vfio-pci, such as nvgrace_gpu_vfio_pci.
        return "vfio" in self.driver or self.driver == "pci-stub"


def read_nvidia_gpus(sys_root: Path) -> list[PciGpu]:
    """Lists NVIDIA's GPUs on the PCI bus, with or without a driver.

    None of the files that it reads waits for a device's lock, so a hung GPU cannot block it.
    """
    top, found = f"{sys_root}/bus/pci/devices", []
    for name in sorted(list_names(top)):
        device = f"{top}/{name}"
        kind = _attribute(device, "class") if _attribute(device, "vendor") == "0x10de" else ""
        if not kind.startswith("0x03"):
            continue
        driver = ""
        with contextlib.suppress(OSError):
            driver = os.path.basename(os.readlink(f"{device}/driver"))
        virtual = os.path.lexists(f"{device}/physfn")
        found.append(PciGpu(name, _attribute(device, "device"), driver, kind.startswith("0x0300"), virtual))
    return found


def _attribute(device: str, name: str) -> str:
    """Returns an empty string if the device has been removed."""
    try:
        with open(f"{device}/{name}", "rb", buffering=0) as file:
            return file.read(64).decode(errors="replace").strip()
    except OSError:
        return ""


def count_nvidia_gpus(sys_root: Path) -> int:
    return len(read_nvidia_gpus(sys_root))


def driver_load_id(sys_root: Path) -> str:
    """Returns an ID that changes whenever NVIDIA's kernel module is loaded. It is empty if none is loaded.

    The kernel makes the module's directory at each load, and sysfs numbers its inodes in a cycle of 2**31.
    The directory's times would not do: they change when the kernel drops the inode from its cache.
    """
    try:
        return str((sys_root / "module/nvidia").stat().st_ino)
    except OSError:
        return ""
