"""The boot's identity, and the owner of a process."""

from pathlib import Path

from nearfit.host.cgroup_names import Owner, owner_of


def boot_id(proc_root: Path) -> str:
    """Empty if procfs does not say, and then no reboot is ever noticed."""
    try:
        return (proc_root / "sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""


def process_owner(proc_root: Path, pid: int) -> Owner | None:
    """None if the process has gone, or is not in this PID namespace."""
    try:
        with open(f"{proc_root}/{pid}/cgroup", errors="replace") as file:
            return owner_of(file.read())
    except OSError:
        return None
