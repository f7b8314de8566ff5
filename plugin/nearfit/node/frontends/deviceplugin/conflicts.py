"""Detecting another plugin that advertises this node's GPUs.

We never call it: NVIDIA's plugin gives each health event to just one of its watchers.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from nearfit.config.host import HostSettings
from nearfit.host.files import list_names
from nearfit.host.procfs import process_name
from nearfit.kube.pods import NodePods
from nearfit.kubelet.device_checkpoint import DeviceCheckpoint
from nearfit.kubelet.sockets import KUBELET_SOCKET, OUR_SOCKET, listener
from nearfit.model import names
from nearfit.model.errors import NearfitError, quote
from nearfit.model.machine import Machine, Pool
from nearfit.model.state import NodeState
from nearfit.model.units import GpuUuid
from nearfit.node.frontends.deviceplugin.dra_driver import DRIVER, DraDriver
from nearfit.node.frontends.deviceplugin.own_lists import OwnLists
from nearfit.runtime.tasks import TaskRunner

CONFLICT = "another GPU plugin"
_KNOWN_SOCKET = re.compile(r"nvidia.?(gpu|mig)|vgpu|gpushare", re.IGNORECASE)
# A restarting kubelet deletes the other plugin's socket too, and it takes a moment to make a new one.
_LINGER_SECONDS = 15


@dataclass(frozen=True, slots=True)
class Conflict:
    name: str
    gpus: frozenset[GpuUuid]
    takes_whole: bool
    """Whether it may be serving nvidia.com/gpu."""


class ConflictDetector:
    def __init__(
        self,
        settings: HostSettings,
        clock: Callable[[], float],
        api: NodePods | None,
        tasks: TaskRunner,
        stored: NodeState,
        grace: float = 0,
    ) -> None:
        """A plugin that served nvidia.com/gpu in `stored` has `grace` more seconds to come back."""
        self._dra_driver = DraDriver(settings, api, tasks)
        self._directory = settings.plugins_dir
        self._proc_root = settings.proc_root
        self._clock = clock
        theirs = frozenset(gpu.uuid for gpu in stored.machine.gpus if CONFLICT in gpu.cordoned)
        ours = stored.held_whole.union(gpu.uuid for gpu in stored.machine.gpus if gpu.can_be_whole) - theirs
        self.own_lists = OwnLists(clock, set() if stored.whole_contested else ours)
        self._last: tuple[Conflict, float] | None = None
        if stored.whole_contested:
            self._last = Conflict("last seen before this start", theirs, takes_whole=True), clock() + grace

    def find(self, machine: Machine, checkpoint: DeviceCheckpoint | None) -> Conflict | None:
        if conflict := self._look(machine, checkpoint):
            self._last = conflict, self._clock()
        elif self._last and self._clock() - self._last[1] > _LINGER_SECONDS:
            self._last = None
        return self._last[0] if self._last else None

    def _look(self, machine: Machine, checkpoint: DeviceCheckpoint | None) -> Conflict | None:
        plugin = self._device_plugin(machine, checkpoint)
        if not (gpus := self._dra_driver.gpus(machine)):
            return plugin
        name = f"NVIDIA's DRA driver {DRIVER}"
        if plugin:
            return Conflict(f"{plugin.name} and {name}", plugin.gpus | gpus, plugin.takes_whole)
        return Conflict(name, gpus, takes_whole=False)

    def _device_plugin(self, machine: Machine, checkpoint: DeviceCheckpoint | None) -> Conflict | None:
        sockets = [
            name
            for name in sorted(list_names(self._directory))
            if name != KUBELET_SOCKET
            and not OUR_SOCKET.fullmatch(name)
            and (self._directory / name).is_socket()
        ]
        if not sockets or not machine.gpus:
            return None
        try:
            advertised = _advertised_by_others(machine, checkpoint, self.own_lists)
        except NearfitError:
            advertised = {}  # The sockets' names can still reveal a known plugin.
        gpus = frozenset().union(*advertised.values()) or frozenset(machine.gpu)
        for name in sockets:
            if _KNOWN_SOCKET.search(name) and (pid := listener(self._directory / name)) is not None:
                takes_whole = "nvidia" in name.lower() or names.WHOLE_GPU in advertised
                return Conflict(f"{self._process(pid)}on {quote(name)}", gpus, takes_whole)
        # An unknown plugin is detected by GPU UUIDs in its device IDs, while any other socket is live.
        if advertised and any(listener(self._directory / name) is not None for name in sockets):
            return Conflict(f"serving {quote(min(advertised))}", gpus, names.WHOLE_GPU in advertised)
        return None

    def _process(self, pid: int) -> str:
        name = process_name(self._proc_root, pid)
        return f"{quote(name)} " if name else ""


def _advertised_by_others(
    machine: Machine, checkpoint: DeviceCheckpoint | None, own_lists: OwnLists
) -> dict[str, set[GpuUuid]]:
    ours = {*names.COUNTED_RESOURCES}
    if any(gpu.pool is Pool.WHOLE for gpu in machine.gpus):
        ours.add(names.WHOLE_GPU)
    advertised = {}
    for resource, ids in (checkpoint.registered if checkpoint else {}).items():
        is_ours = resource in ours or (resource == names.WHOLE_GPU and own_lists.includes(ids))
        text = "" if is_ours else " ".join(ids)
        if gpus := {uuid for uuid in machine.gpu if uuid in text}:
            advertised[resource] = gpus
        elif text and resource == names.WHOLE_GPU and not all(id_.startswith("GPU-") for id_ in ids):
            # These IDs do not say which GPUs they are, but they are not ours.
            advertised[resource] = set(machine.gpu)
    return advertised
