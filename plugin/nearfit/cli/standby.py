"""Whether an instance that waits for the state directory's lock could take over. It writes nothing.

In an upgrade with maxSurge, the DaemonSet controller deletes the old pod once this one is ready, so
everything that can be checked without the lock is checked here.
"""

import importlib
from collections.abc import Iterator
from pathlib import Path

import grpc

from nearfit.config.node import NodeSettings
from nearfit.formats.checkpoint import Damaged
from nearfit.host.cgroups import Cgroups
from nearfit.host.files import grpc_address, require_writable
from nearfit.host.gpus import GpuSource
from nearfit.host.inventory import Inventory, missing_driver
from nearfit.kube.daemon_sets import daemon_set_informer
from nearfit.kube.pods import NodePods
from nearfit.kubelet.device_checkpoint import device_checkpoint_file
from nearfit.kubelet.sockets import KUBELET_SOCKET, listener
from nearfit.model.allocation import SLICES, WHOLE_GPUS
from nearfit.model.errors import NearfitError
from nearfit.model.state import NodeState
from nearfit.node.manager.store import read_state
from nearfit.runtime.tasks import TaskRunner

# A cold start puts these off, to register sooner. The API client is loaded by its first request.
_LATE_IMPORTS = ("nearfit.host.systemd", "psutil")
_QRM_IMPORTS = ("nearfit.node.enforcers.qrm_memory", "nearfit.node.frontends.qrm.frontend")


def has_device_allocations(state: NodeState) -> bool:
    return bool(state.of(SLICES) or state.of(WHOLE_GPUS))


def refuse_unknown_gpus(inventory: Inventory, state: NodeState) -> None:
    # With allocations to look after, a GPU that has fallen off the bus must not stop the plugin.
    if (fault := inventory.unmatched_selection()) and not has_device_allocations(state):
        raise NearfitError(fault)


class Standby:
    def __init__(self, settings: NodeSettings, source: GpuSource, api: NodePods | None) -> None:
        self._settings, self._source = settings, source
        self._inventory = Inventory(settings, source, read_only=True)
        self._device_checkpoint = device_checkpoint_file(settings.plugins_dir)
        self._pods = self._daemon_set = None
        if api:
            self._pods = NodePods(api.server, api.node_name, settings.log_root, settings.pod_labels)
            if settings.daemon_set:
                self._daemon_set = daemon_set_informer(api.server, *settings.daemon_set)

    def start(self, tasks: TaskRunner) -> None:
        for module in _LATE_IMPORTS + _QRM_IMPORTS * ("qrm" in self._settings.apis):
            importlib.import_module(module)
        # gRPC loads its blocking client with the first channel. Making one does not connect it.
        grpc.insecure_channel(grpc_address(self._settings.plugins_dir / KUBELET_SOCKET)).close()
        if self._pods:
            self._pods.start(tasks)
        if self._daemon_set:
            self._daemon_set.start(tasks)

    def obstacles(self) -> list[str]:
        """Checks afresh each time, because the old instance goes on changing the node."""
        found = list(self._cluster_obstacles())
        for check in (self._check_state, self._check_mounts):
            try:
                check()
            except NearfitError as error:
                found.append(str(error))
        return found

    def _check_state(self) -> None:
        settings, gpus = self._settings, self._source.inventory
        require_writable(settings.state_dir, "--state-dir")
        try:
            state = read_state(settings.state_dir) or NodeState()
        except Damaged:
            state = NodeState()  # Taking over sets the file aside and rebuilds it.
        if gpus.count is None and any(gpu.listed for gpu in state.machine.gpus):
            raise NearfitError(
                f"the serving instance has GPUs, but here {gpus.error or 'NVML has not answered yet'}"
            )
        if settings.serves_devices and (reasons := missing_driver(gpus, settings.sys_root)):
            raise NearfitError(reasons[0])
        # A GPU that the serving instance cannot use either must not hold up the rollout.
        usable = {gpu.uuid for gpu in state.machine.gpus if not gpu.unavailable}
        if any(d.uuid in usable and d.uuid not in self._source.readings for d in gpus.devices.values()):
            raise NearfitError("the GPUs are being read for the first time")
        refuse_unknown_gpus(self._inventory, state)

    def _check_mounts(self) -> None:
        settings = self._settings
        if not settings.serves_devices:
            return
        require_writable(settings.cdi_dir, "--cdi-dir")
        require_writable(Path(Cgroups(settings.cgroup_root).top().path), "--cgroup-root")
        self._device_checkpoint.read()
        if listener(socket := settings.plugins_dir / KUBELET_SOCKET) is None:
            raise NearfitError(f"no kubelet listens on {socket}. Check --device-plugin-dir.")

    def _cluster_obstacles(self) -> Iterator[str]:
        if self._pods and not self._pods.is_current:
            yield f"the API server has not listed the node's pods: {self._pods.error or 'not yet'}"
        if not (informer := self._daemon_set):
            return
        # With maxSurge, the controller forgets a node once its old pod is gone. Without this check, a
        # release that fails only after it has taken over would reach every node.
        found = next(iter(list(informer.items.values())), None)
        if not informer.is_current:
            yield f"the API server has not listed the DaemonSet: {informer.error or 'not yet'}"
        elif found is None:
            yield "the DaemonSet does not exist. Check --daemon-set."
        elif found.unready >= found.max_unavailable:
            yield (
                f"the DaemonSet has no ready pod on {found.unready} of its nodes, and maxUnavailable is "
                f"{found.max_unavailable}. Fix those nodes, roll back, or raise maxUnavailable."
            )
