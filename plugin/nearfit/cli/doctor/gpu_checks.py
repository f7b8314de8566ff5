"""Checks the driver and the GPUs' NUMA nodes."""

from collections.abc import Iterator

from nearfit.cli.doctor.findings import Finding, Node, fault, ok, skipped, warning
from nearfit.host.sysfs import count_nvidia_gpus
from nearfit.model.drivers import UPGRADE_DRIVER, driver_problem, garbles_processes
from nearfit.model.machine import Pool
from nearfit.model.units import join_ids

_KERNEL_LOG = "Look for Xid errors in the kernel's log, and reset the GPU or reboot."
_FIND_MISSING = (
    "Look for NVRM errors in the kernel's log, and reboot. In a container, set NVIDIA_VISIBLE_DEVICES=all. "
    "Bind a GPU that is left out on purpose to vfio-pci or pci-stub."
)


def driver(node: Node) -> Iterator[Finding]:
    inventory, backend = node.inventory, node.settings.gpu_backend
    if backend != "nvml":
        yield skipped(f"--gpu-backend is {backend}.")
    elif inventory.error:
        fix = "Install and load NVIDIA's driver. In a container, use NVIDIA's runtime or set --driver-roots."
        if not count_nvidia_gpus(node.settings.sys_root):
            fix = f"The PCI bus shows no NVIDIA GPU. If this node should have one: {fix[0].lower()}{fix[1:]}"
        yield fault(f"{inventory.error}.", fix)
    elif not inventory.complete:
        yield fault("NVML hangs.", _KERNEL_LOG)
    elif not inventory.count:
        yield fault("The driver reports no GPU.", "In a container, set NVIDIA_VISIBLE_DEVICES=all.")
    elif problem := driver_problem(inventory.driver):
        yield (fault if garbles_processes(inventory.driver) else warning)(problem, UPGRADE_DRIVER)
    else:
        yield ok(f"Version {inventory.driver}, with {inventory.count} GPU{'s' * (inventory.count != 1)}.")
    if (missing := node.machine.missing) and missing.count and not inventory.error:
        yield fault(missing.describe(), _FIND_MISSING)
    for index, reason in inventory.unreadable.items():
        yield fault(f"GPU {index} cannot be read: {reason}.", _KERNEL_LOG)
    for gpu in node.machine.gpus:
        if gpu.fault:
            yield fault(f"GPU {gpu.index} is unhealthy: {gpu.fault}.", _KERNEL_LOG)
        elif gpu.pool is Pool.NONE and not node.exporter_only:
            yield warning(
                f"GPU {gpu.index} is in MIG mode, and is not advertised.",
                f"Run 'nvidia-smi -i {gpu.index} -mig 0'.",
            )


def locality(node: Node) -> Iterator[Finding]:
    machine = node.machine
    with_memory = [found for found in machine.numa if found.has_host_memory]
    unknown = [gpu.index for gpu in machine.gpus if gpu.numa is None]
    far = [gpu.index for gpu in machine.gpus if gpu.numa is not None and not machine.is_local(gpu)]
    if not with_memory:
        yield warning(
            "sysfs shows no NUMA node, so no host memory is advertised.",
            "Check --sys-root, and that the kernel has NUMA.",
        )
    elif not machine.gpus:
        yield skipped("There is no GPU.")
    elif unknown and len(with_memory) > 1:
        yield warning(
            f"The NUMA node of GPU {join_ids(unknown)} is unknown, so local memory is not guaranteed.",
            "Give its PCI bus a node in the firmware or hypervisor, or write one to sysfs's numa_node.",
        )
    elif far:
        yield warning(
            f"The NUMA node of GPU {join_ids(far)} has no host memory, so its pods use the nearest that has.",
            "Spread the memory modules over all the nodes, or set the firmware to fewer nodes.",
        )
    else:
        yield ok(
            "Each GPU has host memory on its own NUMA node."
            if len(with_memory) > 1
            else "There is only one NUMA node."
        )
