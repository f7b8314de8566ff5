"""Reads the boot ID and facts about processes from procfs."""

import os
import time
from pathlib import Path
from typing import NamedTuple

_TICKS = os.sysconf("SC_CLK_TCK")
_START_TIME_FIELD = 19
_LONGEST_FILE = 1 << 16


class ProcessStart(NamedTuple):
    command: bytes
    ticks: int

    def is_after(self, moment: float) -> bool:
        """Whether the process started after `moment` on the monotonic clock.

        Ages are compared, because the monotonic clock stops during a suspend and the boot clock does not.
        """
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - self.ticks / _TICKS
        return 0 <= age < time.monotonic() - moment


def boot_id(proc_root: Path) -> str:
    """Returns an empty string if procfs has no boot ID, in which case reboots go unnoticed."""
    try:
        return (proc_root / "sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""


def read_file(proc_root: str, pid: int, name: str) -> bytes | None:
    """Returns None if the process has ended or is not visible.

    It uses plain system calls, because it runs for every process in every sample.
    """
    try:
        file = os.open(f"{proc_root}/{pid}/{name}", os.O_RDONLY)
        try:
            return os.read(file, _LONGEST_FILE)
        finally:
            os.close(file)
    except OSError:
        return None


def process_start(proc_root: str, pid: int) -> ProcessStart | None:
    """Returns when the process started, or None if it cannot be read.

    psutil gives the start by the wall clock and to the second, which is too coarse to compare with a sample's
    time.
    """
    # The command may hold spaces and brackets of its own.
    head, _, tail = (read_file(proc_root, pid, "stat") or b"").rpartition(b")")
    try:
        return ProcessStart(head.partition(b"(")[2], int(tail.split()[_START_TIME_FIELD]))
    except (IndexError, ValueError):
        return None


def process_name(proc_root: Path, pid: int) -> str:
    """Returns an empty string if the name is unknown. psutil would read the command line, which can hang."""
    start = process_start(str(proc_root), pid)
    return start.command.decode(errors="replace") if start else ""
