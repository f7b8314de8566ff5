"""Moves a process's pages between NUMA nodes.

It makes the system call itself, because glibc has no wrapper and libnuma may not be installed.
"""

import ctypes
import errno
import os
import platform
from collections.abc import Set

from nearfit.model.errors import NearfitError
from nearfit.model.units import NumaId

_MIGRATE_PAGES = {"x86_64": 256, "aarch64": 238, "riscv64": 238, "ppc64le": 258, "s390x": 287}
_WORD = 8 * ctypes.sizeof(ctypes.c_ulong)


def migrate_pages(pid: int, sources: Set[NumaId], targets: Set[NumaId]) -> None:
    """Blocks until the kernel has moved all the pages that it can."""
    if (number := _MIGRATE_PAGES.get(platform.machine())) is None:
        raise NearfitError(f"nearfit does not know the number of migrate_pages(2) on {platform.machine()}")
    words = max(*sources, *targets) // _WORD + 1

    def mask(nodes: Set[NumaId]) -> ctypes.Array[ctypes.c_ulong]:
        bits = sum(1 << node for node in nodes)
        return (ctypes.c_ulong * words)(*(bits >> (_WORD * word) for word in range(words)))

    def error_of(process: int, away_from: Set[NumaId]) -> int:
        # The kernel reads one bit fewer than the mask size that it is given.
        sizes = map(ctypes.c_long, (number, process, words * _WORD + 1))
        failed = ctypes.CDLL(None, use_errno=True).syscall(*sizes, mask(away_from), mask(targets)) < 0
        return ctypes.get_errno() if failed else 0

    # EINVAL means either that the process is exiting or that nearfit may not use the targets. A call that
    # moves nothing in our own process fails only in the second case.
    if (code := error_of(pid, sources)) == errno.EINVAL:
        code = error_of(0, frozenset())
    if code not in (0, errno.ESRCH):
        raise NearfitError(os.strerror(code))
