"""`nearfit demo` runs the real plugin on a simulated host, and explains each step."""

import contextlib
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console
from rich.padding import Padding

from nearfit.cli.status import fetch_report
from nearfit.cli.status_printer import draw, plain
from nearfit.cli.top import fetch_top
from nearfit.cli.top_printer import top_lines
from nearfit.config.values import Address
from nearfit.formats.status import Report
from nearfit.host.cgroups import Cgroups
from nearfit.model import names
from nearfit.model.errors import NearfitError
from nearfit.model.units import PodUid
from nearfit.simulation.host import SimulatedHost
from nearfit.simulation.kubelet import NotStarted, SimulatedKubelet
from nearfit.simulation.process import NodeProcess

_INTRO = """\
Real:      the plugin, its gRPC calls, its placement, checkpoint and metrics.
Simulated: four 80 GiB GPUs and their use, two NUMA nodes, cgroups, the kubelet
           and the pods. All of it lives in a temporary directory."""

_PODS = {
    "notebook": {names.GPU_MEMORY: 19, names.GPU_PERCENT: 25, names.NUMA_MEMORY: 32},
    "inference": {names.GPU_MEMORY: 30, names.GPU_PERCENT: 50, names.NUMA_MEMORY: 48},
    "training": {names.GPU_MEMORY: 120, names.GPU_COUNT: 2, names.NUMA_MEMORY: 96},
    "finetune": {names.GPU_MEMORY: 60, names.GPU_PERCENT: 60, names.NUMA_MEMORY: 40},
    "too-big": {names.GPU_MEMORY: 50},
}
# This is the percentage of its slice that each pod appears to use.
_USE_PERCENT = {"notebook": 190, "inference": 90, "training": 85, "finetune": 0}
_METRIC = "nearfit_container_gpu_memory_used_bytes"
_LONGEST_TEMP_DIR = 32


def run_demo(address: Address, *, once: bool) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(0))
    # A socket's path is limited to 107 bytes.
    parent = None if len(tempfile.gettempdir().encode()) <= _LONGEST_TEMP_DIR else "/tmp"
    with contextlib.ExitStack() as cleanup:
        root = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="nearfit-", dir=parent))
        _Demo(Path(root), address, cleanup).run(once=once)


class _Demo:
    def __init__(self, root: Path, address: Address, cleanup: contextlib.ExitStack) -> None:
        self._console = Console(highlight=False, markup=False)
        self._cleanup = cleanup
        self._host = SimulatedHost(root)
        self._host.add_numa_node(0, 129, "0-31", [10, 21])
        self._host.add_numa_node(1, 129, "32-63", [21, 10])
        self._flags = self._host.flags() | {
            "gpu-backend": "simulated",
            "metrics-address": str(address),
            "sample-interval": "200ms",
        }
        self._kubelet = SimulatedKubelet(self._host)

    def run(self, *, once: bool) -> None:
        self._console.print(_INTRO)
        self._kubelet.start()
        self._cleanup.callback(self._kubelet.stop)

        self._heading("1. The plugin registers with the kubelet")
        node = self._start_node()
        for resource in names.COUNTED_RESOURCES:
            self._say(f"{resource}: {len(self._kubelet.healthy(resource))}")

        self._heading("2. Pods arrive")
        for name, limits in _PODS.items():
            amounts = (f"{r.removeprefix(names.PREFIX)}: {amount}" for r, amount in limits.items())
            self._say(f"{name} ({', '.join(amounts)})")
            if name not in _USE_PERCENT:
                # Wait until the notebook's use beyond its slice is seen, so that the refusal mentions it.
                _wait(lambda: any(gpu.unbooked_bytes for gpu in self._report().gpus))
            self._say(self._run_pod(name, limits), indent=6)

        self._heading("3. The plugin is killed with SIGKILL, and restarts from its checkpoint")
        before = self._report()
        node.kill()
        self._kubelet.wait_until(lambda: not any(map(self._kubelet.is_served, names.COUNTED_RESOURCES)))
        node = self._start_node()
        after = self._report()
        if (after.grants, after.pins) != (before.grants, before.pins):
            raise NearfitError("the allocations changed during the restart. Please report this.")
        self._say(f"All {len(after.grants)} allocations are unchanged.")

        _wait(
            lambda: bool(
                (found := fetch_top(self._host.state)) and all(g.samples for g in found.snapshot.gpus)
            )
        )

        self._heading("4. nearfit status")
        draw(self._report(), self._console)

        self._heading("5. nearfit top")
        if found := fetch_top(self._host.state):
            self._console.print(*top_lines(found, self._console, None), sep="\n")

        self._heading("6. Metrics: each container's own use of each GPU")
        self._show_metrics(node, sum(len(allocation.gpus) for allocation in after.grants))
        if not once:
            self._heading("The node is still running; Ctrl-C ends it. In another terminal, try:")
            self._console.print(f"  curl {node.url()}/metrics", soft_wrap=True)
            self._console.print(f"  {sys.argv[0]} top --state-dir {self._host.state}", soft_wrap=True)
            node.child.wait()

    def _heading(self, text: str) -> None:
        self._console.print(f"\n{text}", style="bold")

    def _say(self, text: str, indent: int = 3) -> None:
        self._console.print(Padding(plain(text), (0, 0, 0, indent), expand=False))

    def _report(self) -> Report:
        return fetch_report(self._host.state, self._host.root / "log")

    def _start_node(self) -> NodeProcess:
        node = NodeProcess(self._flags, self._host.root / "node.log")
        self._cleanup.callback(node.kill)
        node.url()
        if not self._kubelet.wait_until(lambda: all(map(self._kubelet.is_served, names.COUNTED_RESOURCES))):
            raise NearfitError(f"the plugin did not register: {node.log.read_text()}")
        return node

    def _run_pod(self, name: str, limits: dict[str, int]) -> str:
        pod = self._kubelet.admit(name, {"main": limits})
        try:
            self._kubelet.start_containers(pod, SIMULATED_GPU_USE_PERCENT=str(_USE_PERCENT.get(name, 0)))
        except NotStarted as refusal:
            return f"refused: {str(refusal).removeprefix('nearfit: ')}"
        index = {str(gpu.uuid): str(gpu.index) for gpu in self._report().gpus}
        gpus = " and ".join(index[uuid] for uuid in pod.env["main"]["NEARFIT_GPU_UUIDS"].split(","))
        [node] = Cgroups(self._host.root / "cgroup").pods()[PodUid(pod.uid)].mems()
        self._host.place_pages(pod.uid, {node: pod.memory_limit * 2 // 3})
        return f"started on GPU {gpus}, with its memory pinned to NUMA node {node}"

    def _show_metrics(self, node: NodeProcess, expected: int) -> None:
        def lines() -> list[str]:
            families = text_string_to_metric_families(node.get("/metrics"))
            return [
                f'{_METRIC}{{pod="{s.labels["pod"]}",gpu="{s.labels["gpu"]}",...}} {s.value:.3g}'
                for family in families
                for s in family.samples
                if s.name == _METRIC
            ]

        _wait(lambda: len(lines()) == expected)
        for line in lines():
            self._console.print(f"   {line}", soft_wrap=True)


def _wait(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 10
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)
