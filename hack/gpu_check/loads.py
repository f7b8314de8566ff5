"""Starts the CUDA processes, and finds the PID by which the driver knows each."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from hack.gpu_check import smi
from nearfit.model.errors import NearfitError

_LOOKS = 5


class Load(NamedTuple):
    child: subprocess.Popen[str]
    listed_pid: int | None
    """The PID that the driver reports, or None. In another PID namespace, it differs from the child's."""


class Loads:
    def __init__(self, uuid: str) -> None:
        self._uuid = uuid
        self._children: list[subprocess.Popen[str]] = []

    def _spawn(self, mib: int, kind: str, cgroup: Path | None) -> tuple[subprocess.Popen[str], str]:
        command = [sys.executable, "-P", Path(__file__).with_name("load.py"), str(mib), kind]
        child = subprocess.Popen(
            [*command, *filter(None, [cgroup])],
            env=os.environ | {"CUDA_VISIBLE_DEVICES": self._uuid},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._children.append(child)
        return child, child.stdout.readline().strip()

    def start(self, mib: int, kind: str) -> Load:
        before = smi.processes(self._uuid).keys()
        child, said = self._spawn(mib, kind, None)
        if said != "ready":
            raise NearfitError(
                f"the CUDA process did not start: {said or 'it ended without a word'}. "
                "Check that CUDA programs run for this user, and that the GPU has 4 GiB free."
            )
        for _ in range(_LOOKS):
            new = smi.processes(self._uuid).keys() - before
            if child.pid in new or len(new) == 1:
                return Load(child, child.pid if child.pid in new else new.pop())
            time.sleep(0.2)
        return Load(child, None)

    def try_allocation(self, mib: int, cgroup: Path) -> str:
        """Returns "ready", or the call that failed with its error."""
        child, said = self._spawn(mib, "idle", cgroup)
        child.communicate()
        return said

    def kill_all(self) -> None:
        for child in self._children:
            child.kill()
