"""The real `nearfit exporter`, on a simulated host that shows each CUDA process as a pod of its own."""

import time
import uuid as uuids
from pathlib import Path
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from nearfit.simulation.host import SimulatedHost
from nearfit.simulation.process import NodeProcess

_SIMULATED = ("kubelet-dir", "state-dir", "cgroup-root", "log-root", "api-server")


class Scrape(NamedTuple):
    """One GPU's series."""

    at: float
    values: dict[tuple[str, str], float]
    """The values by metric name and pod name. The pod name is empty for the GPU's own series."""
    failing: dict[str, str]

    def get(self, name: str, pod: str = "", scale: float = 1) -> float | None:
        value = self.values.get((name, pod))
        return None if value is None else value / scale

    @property
    def sampled_at(self) -> float:
        return self.at - (self.get("gpu_sample_age_seconds") or 0)


class Exporter:
    def __init__(self, uuid: str, root: Path, log: Path) -> None:
        self._uuid, self._host = uuid, SimulatedHost(root)
        self._proc = root / "listed"
        self._proc.mkdir()
        flags = {flag: value for flag, value in self._host.flags().items() if flag in _SIMULATED}
        flags |= {"metrics-address": "127.0.0.1:0", "dcgm-names": "true", "proc-root": str(self._proc)}
        self.process = NodeProcess(flags, log, command="exporter")

    def add_pod(self, name: str, listed_pid: int) -> None:
        """The simulated host makes up a PID, so the exporter's /proc links the driver's to that one."""
        self._host.add_pod(uid := str(uuids.uuid4()), name, None)
        made_up = self._host.add_process(uid, name, "main", {})
        (link := self._proc / str(listed_pid)).unlink(missing_ok=True)
        link.symlink_to(self._host.root / f"proc/{made_up}")

    def scrape(self) -> Scrape:
        text, at = self.process.get("/metrics"), time.monotonic()
        samples = [
            sample
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if self._uuid in (sample.labels.get("uuid"), sample.labels.get("UUID"))
        ]
        # DCGM's names repeat the GPU's own figure for each pod.
        values = {
            (s.name.removeprefix("nearfit_"), "" if "UUID" in s.labels else s.labels.get("pod", "")): s.value
            for s in samples
        }
        failing = {s.labels["query"]: s.labels["reason"] for s in samples if "query" in s.labels}
        return Scrape(at, values, failing)
