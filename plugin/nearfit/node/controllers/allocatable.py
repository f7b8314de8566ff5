"""Lowers the node's allocatable counts as soon as a device list shrinks.

The kubelet reports a new list up to 10 s later. Meanwhile kube-scheduler would bind pods for devices that
have gone, and the kubelet would fail them. Raising a count is left to the kubelet.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Protocol

from nearfit.kube.nodes import NodeMarks, replace_allocatable
from nearfit.model import names
from nearfit.model.gpu_health import is_settled
from nearfit.model.machine import Machine
from nearfit.model.quantities import parse_quantity
from nearfit.node.controllers.node_watch import NodeWatch
from nearfit.node.controllers.node_writer import NodeWriter, Write


class _Device(Protocol):
    @property
    def healthy(self) -> bool: ...


class _DeviceList(Protocol):
    @property
    def items(self) -> Mapping[str, _Device]: ...

    @property
    def contested(self) -> bool: ...


class AllocatableLowerer(NodeWriter[Mapping[str, str]]):
    task_name = "node allocatable"
    # Each of a node's GPUs can leave a list between two of the kubelet's reports.
    burst = 16

    def __init__(self, watch: NodeWatch, hardware: Callable[[], Machine]) -> None:
        super().__init__(watch)
        self._hardware = hardware
        self._has_settled = False
        self._counts: Mapping[str, int] = {}

    def on_device_lists(self, device_lists: Mapping[str, _DeviceList]) -> None:
        """It runs on the manager's thread, so the hardware is that from which the lists were made."""
        # At a start the lists lack the GPUs that NVML has yet to read, which return within moments.
        self._has_settled = self._has_settled or is_settled(self._hardware())
        if not self._has_settled:
            return
        # A resource that is no longer listed has no device. Only nvidia.com/gpu may have another owner then.
        counts = {resource: 0 for resource in self._counts if resource != names.WHOLE_GPU}
        for resource, devices in device_lists.items():
            if not devices.contested:
                counts[resource] = sum(device.healthy for device in devices.items.values())
        if counts != self._counts:
            self._counts = counts
            self._wake.set()

    def _part_of(self, node: NodeMarks) -> Mapping[str, str]:
        return node.allocatable

    def _goal(self) -> object:
        return self._counts

    def _needed_write(self, seen: Mapping[str, str]) -> Write | None:
        lower = {
            resource: count
            for resource, count in self._counts.items()
            if count < (parse_quantity(seen.get(resource, "0")) or 0)
        }
        return partial(replace_allocatable, self._server, self._node, seen, lower) if lower else None
