"""Finds GPUs that are on the PCI bus but that NVML does not list."""

from collections.abc import Sequence

from nearfit.host.gpus import DeviceInventory
from nearfit.host.sysfs import PciGpu, pci_address
from nearfit.model.machine import MissingGpus


def find_missing(inventory: DeviceInventory, bus: Sequence[PciGpu]) -> MissingGpus | None:
    """Returns None until NVML has either failed to start or answered for every GPU that it counts."""
    # The kernel module does not load without a GPU, so a node that loses its only one has no NVML.
    if not inventory.error and not inventory.complete:
        return None
    listed = {pci_address(device.bus_id) for device in inventory.devices.values()}
    working = [gpu for gpu in bus if gpu.address in listed]
    explained = listed | set(map(pci_address, inventory.excluded))
    models = {gpu.model for gpu in working}
    unlisted = tuple(gpu.address for gpu in bus if gpu.address not in explained and _is_expected(gpu, models))
    # NVML counts a GPU that it cannot read, but gives no address for it. That one is reported elsewhere.
    count = max(0, len(unlisted) - ((inventory.count or 0) - len(working)))
    return MissingGpus(count, unlisted if count else ())


def _is_expected(gpu: PciGpu, working_models: set[str]) -> bool:
    if gpu.virtual:
        return False
    if gpu.driver:
        return gpu.driver == "nvidia"
    # A failed probe leaves a GPU with no driver. So does a display card that is too old for the driver.
    return not gpu.display or gpu.model in working_models
