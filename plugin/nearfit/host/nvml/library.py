"""Finds the NVML library in the host's files, for a container into which no runtime has mounted it."""

import os
import platform
from collections.abc import Iterable
from pathlib import Path

from nearfit.host.root import resolve_within

NAME = "libnvidia-ml.so.1"
_MULTIARCH = f"usr/lib/{platform.machine()}-linux-gnu"
# The 64-bit directories come first: /usr/lib may hold a 32-bit copy.
_DIRECTORIES = (
    _MULTIARCH,
    f"{_MULTIARCH}/nvidia/current",
    "usr/lib64",
    "lib64",
    "usr/lib",
    "usr/local/lib",
    "",
)


def find_library(roots: Iterable[Path]) -> Path | None:
    candidates = (resolve_within(root, f"{below}/{NAME}") for root in roots for below in _DIRECTORIES)
    return next((path for path in candidates if path and os.path.isfile(path)), None)
