"""Runs `nearfit node` or `nearfit exporter` as a child process, on a simulated host."""

import os
import re
import signal
import subprocess
import sys
import time
import urllib.request
from collections.abc import Mapping
from pathlib import Path

from nearfit.model.errors import NearfitError

_TIMEOUT = 60


class NodeProcess:
    def __init__(
        self, flags: Mapping[str, str], log: Path, env: Mapping[str, str] | None = None, command: str = "node"
    ) -> None:
        """The child does not inherit the caller's NEARFIT_ variables."""
        self.log = log
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("NEARFIT_")}
        with log.open("wb") as output:
            self.child = subprocess.Popen(
                [sys.executable, "-P", "-m", "nearfit", command, *(f"--{k}={v}" for k, v in flags.items())],
                env=inherited | dict(env or {}),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

    def url(self) -> str:
        """Waits until the process serves HTTP, and returns its URL."""
        deadline = time.monotonic() + _TIMEOUT
        while not (found := re.search(r'(?:metrics|probes) on (\S*):([0-9]+)["\n]', self.log.read_text())):
            if self.child.poll() is not None or time.monotonic() > deadline:
                raise NearfitError(f"the plugin did not start: {self.log.read_text().strip()}")
            time.sleep(0.02)
        return f"http://{found[1] or '127.0.0.1'}:{found[2]}"

    def get(self, route: str) -> str:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(self.url() + route, timeout=_TIMEOUT) as response:
            return str(response.read().decode())

    def kill(self, number: int = signal.SIGKILL) -> int:
        self.child.send_signal(number)
        return self.child.wait(_TIMEOUT)
