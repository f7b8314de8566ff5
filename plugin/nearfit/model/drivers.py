"""Which versions of NVIDIA's driver are supported."""

import re

MINIMUM_DRIVER = "535.104.05"
UPGRADE_DRIVER = f"Upgrade the driver to {MINIMUM_DRIVER} or newer."


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall("[0-9]+", version)))


def _is_too_old(version: str) -> bool:
    """False for a version that is unknown."""
    return () < _numbers(version) < _numbers(MINIMUM_DRIVER)


def garbles_processes(version: str) -> bool:
    """Early R535 changed the size of a process's entry, and 535.98 withdrew the calls that list them."""
    return _is_too_old(version) and _numbers(version)[0] == 535


def driver_problem(version: str) -> str:
    """Empty if the version is supported."""
    if garbles_processes(version):
        return f"Driver {version} lists processes wrongly, so containers' use and overruns go unseen."
    return f"Driver {version} is older than nearfit supports." if _is_too_old(version) else ""
