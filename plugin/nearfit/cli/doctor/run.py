"""Inspects the node once, runs each check, and prints the findings."""

import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import msgspec

from nearfit.cli import service
from nearfit.cli.doctor import delivery_checks, gpu_checks, kubelet_checks, runtime_checks
from nearfit.cli.doctor.findings import Finding, Node, Result, from_text
from nearfit.config.node import NodeSettings
from nearfit.host.gpus import DeviceInventory
from nearfit.host.inventory import Inventory
from nearfit.model.errors import NearfitError
from nearfit.model.machine import Machine
from nearfit.model.state import NodeState
from nearfit.node.delivery import Delivery
from nearfit.runtime.tasks import TaskRunner

Check = Callable[[Node], Iterator[Finding]]

_CHECKS: dict[str, Check] = {
    "driver": gpu_checks.driver,
    "toolkit": delivery_checks.toolkit,
    "cdi": runtime_checks.cdi,
    "cgroup-mount": runtime_checks.cgroup_mount,
    "cgroup-driver": runtime_checks.cgroup_driver,
    "pid-namespace": kubelet_checks.pid_namespace,
    "kubelet": kubelet_checks.sockets,
    "kubernetes": kubelet_checks.version,
    "rival-plugin": kubelet_checks.conflicting_plugin,
    "memory-manager": kubelet_checks.memory_manager,
    "numa": gpu_checks.locality,
    "qrm": kubelet_checks.qrm,
    "logs": kubelet_checks.logs,
    "directories": kubelet_checks.directories,
}
_FOR_EXPORTER = ("driver", "cgroup-mount", "pid-namespace", "kubelet", "logs")
_FOR_DEVICES = ("toolkit", "cdi", "kubelet", "kubernetes", "rival-plugin")
_TIMEOUT = 10
_STYLES = {Result.OK: "green", Result.SKIPPED: "dim", Result.WARNING: "yellow", Result.FAULT: "bold red"}


def run_doctor(settings: NodeSettings, *, exporter_only: bool, as_json: bool) -> None:
    inventory, machine, settings_error = _inspect_gpus(settings)
    delivery = Delivery(settings, time.monotonic)
    if not exporter_only:
        try:
            delivery.refresh(machine)
        except OSError as error:
            settings_error = settings_error or str(error)
    node = Node(settings, inventory, machine, delivery, exporter_only)
    rows = [("settings", from_text(Result.FAULT, settings_error))] if settings_error else []
    for name in _FOR_EXPORTER if exporter_only else _for_node(settings):
        rows += [(name, finding) for finding in _run(_CHECKS[name], node)]
    faults = sum(finding.result is Result.FAULT for _, finding in rows)
    if as_json:
        report = {
            "ok": not faults,
            "checks": [{"check": name, **found._asdict()} for name, found in _encodable(rows)],
        }
        sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
    else:
        _draw(rows, faults)
    sys.exit(1 if faults else 0)


def _for_node(settings: NodeSettings) -> list[str]:
    not_applicable = [
        *(() if settings.serves_devices else _FOR_DEVICES),
        *(() if "qrm" in settings.apis else ["qrm"]),
    ]
    return [name for name in _CHECKS if name not in not_applicable]


def _inspect_gpus(settings: NodeSettings) -> tuple[DeviceInventory, Machine, str]:
    """The last result is the error, if any, that would stop `nearfit node` with these settings."""
    source = None
    tasks = TaskRunner()
    try:
        source = service.sample_gpus(settings, tasks).source
        source.wait_until_read(_TIMEOUT)
        inventory = source.inventory
        silent = {
            i: "NVML hangs" for i, device in inventory.devices.items() if device.uuid not in source.readings
        }
        builder = Inventory(settings, source, read_only=True)
        machine = builder.machine(NodeState())
        gpus = tuple(replace(gpu, fault=silent.get(gpu.index, gpu.fault)) for gpu in machine.gpus)
        return inventory, replace(machine, gpus=gpus), builder.unmatched_selection()
    except NearfitError as error:
        return source.inventory if source else DeviceInventory(count=0), Machine(), str(error)
    finally:
        tasks.stop(0)


def _run(check: Check, node: Node) -> Iterator[Finding]:
    try:
        yield from check(node)
    except (NearfitError, OSError) as error:
        yield from_text(Result.FAULT, str(error))


def _encodable(rows: list[tuple[str, Finding]]) -> Iterator[tuple[str, Finding]]:
    """Escapes the bytes of paths that are not valid text, which JSON cannot hold."""
    for name, found in rows:
        yield name, found._replace(message=found.message.encode(errors="backslashreplace").decode())


def _draw(rows: list[tuple[str, Finding]], faults: int) -> None:
    from rich.console import Console
    from rich.table import Table

    from nearfit.cli.status_printer import plain

    table = Table.grid(padding=(0, 2))
    for wraps in (False, False, True):
        table.add_column(no_wrap=not wraps, overflow="fold")
    for name, found in rows:
        table.add_row(plain(found.result, _STYLES[found.result]), name, plain(found.message))
        if found.fix:
            table.add_row("", "", plain(f"Fix: {found.fix}", "bold"))
    warnings = sum(finding.result is Result.WARNING for _, finding in rows)
    console = Console(highlight=False)
    console.print(table)
    console.print(f"\n{faults} fault{'s' * (faults != 1)}, {warnings} warning{'s' * (warnings != 1)}.")
