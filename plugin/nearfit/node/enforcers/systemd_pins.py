"""Keeps pins in systemd, and bounds the time that this may take."""

import time
from collections.abc import Set
from pathlib import Path

from nearfit.host.cgroups import PodCgroup
from nearfit.model.errors import NearfitError
from nearfit.model.units import NumaId, PodUid

# The kubelet's calls to systemd queue behind ours, so ours may take only this long in each period.
_WAIT_SECONDS, _PERIOD_SECONDS = 3, 15


class SystemdPins:
    def __init__(self, host_root: Path) -> None:
        self._host_root = host_root
        self._accepted: dict[PodUid, frozenset[NumaId]] = {}
        self._period_ends = self._waited = 0.0

    def set(self, pod: PodUid, cgroup: PodCgroup, nodes: frozenset[NumaId]) -> str:
        """Returns a warning if it fails. Does nothing where systemd does not own the cpuset."""
        if not cgroup.unit or (self._accepted.get(pod) == nodes and cgroup.mems() == nodes):
            return ""
        from nearfit.host import systemd

        self._accepted.pop(pod, None)
        if (started := time.monotonic()) >= self._period_ends:
            self._period_ends, self._waited = started + _PERIOD_SECONDS, 0.0
        cause = "it is slow or does not answer"
        if self._waited < _WAIT_SECONDS:
            try:
                systemd.set_allowed_memory_nodes(self._host_root, Path(cgroup.path), nodes, _WAIT_SECONDS)
            except TimeoutError:
                pass
            except OSError as error:
                cause = error.strerror or str(error)
            except NearfitError as error:
                cause = str(error)
            else:
                self._accepted[pod] = nodes
                return ""
            finally:
                self._waited += time.monotonic() - started
        return (
            f"Pins cannot be set in systemd at {self._host_root / systemd.SOCKET}: {cause}. systemd may "
            "erase the pin of a pod that has no process, until nearfit puts it back. Check that nearfit is "
            "privileged and in the host's PID namespace, and that systemd is 244 or newer."
        )

    def forget_all_but(self, pods: Set[PodUid]) -> None:
        self._accepted = {pod: nodes for pod, nodes in self._accepted.items() if pod in pods}
