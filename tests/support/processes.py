"""Real processes, shown under other PIDs in a made-up procfs."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

MIB = 1 << 20
_PROGRAM = """
import sys
open("/proc/self/comm", "wb", buffering=0).write(b"trainer")
held = b"x" * int(sys.argv[1])
print(flush=True)
while sys.argv[2] == "True":
    pass
sys.stdin.read()
"""


@contextlib.contextmanager
def real_process(mib=0, spins=False):
    """Yields the PID of a process named `trainer`, once it has touched that much memory."""
    command = [sys.executable, "-S", "-c", _PROGRAM, str(mib * MIB), str(spins)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        try:
            child.stdout.readline()
            yield child.pid
        finally:
            child.kill()


def link_process(proc_root: Path, pid, real_pid):
    (proc_root / str(pid)).mkdir(exist_ok=True)
    for name in ("stat", "statm", "status"):
        (link := proc_root / f"{pid}/{name}").unlink(missing_ok=True)
        link.symlink_to(f"/proc/{real_pid}/{name}")


def hang(file: Path):
    """Opening a FIFO blocks in the kernel, as reading the files of a stuck process does."""
    file.unlink()
    os.mkfifo(file)


def release(file: Path, real_pid):
    """Ends the calls that wait for the file, and puts the real one back."""
    fifo = file.rename(file.with_suffix(".fifo"))
    file.symlink_to(f"/proc/{real_pid}/{file.name}")
    os.close(os.open(fifo, os.O_RDWR))
