"""Prints a node's state as tables that fit in 80 columns."""

import math
import sys
from collections.abc import Iterator

from rich.console import Console
from rich.table import Table
from rich.text import Text

from nearfit.formats.status import GpuRow, PodRow, Report
from nearfit.model.errors import printable
from nearfit.model.limits import InForce, Limit
from nearfit.model.machine import CORDONED
from nearfit.model.units import as_ranges, in_gib

_BAR = 20


def plain(text: str, style: str = "") -> Text:
    """Escapes control characters and disables markup, because names and reasons come from users."""
    shown = printable(text)
    encoding = sys.stdout.encoding or "utf-8"
    return Text(shown.encode(encoding, "backslashreplace").decode(encoding), style)


def draw(report: Report, console: Console) -> None:
    blocks = blocks_for(console)
    tables = [_gpus(report, blocks), _numa(report, blocks), _allocations(report), _qrm(report)]
    for table in tables:
        if table.row_count:
            console.print(table, "")
    if not report.grants and not report.pins and not report.qrm:
        console.print("Nothing is allocated.")
    for label, style, text in _notes(report):
        line = Table.grid(padding=(0, 1))
        line.add_column(no_wrap=True, style=style)
        line.add_column(overflow="fold")
        line.add_row(label, plain(text))
        console.print(line)


def _table(*headers: str) -> Table:
    """A header that starts with `>` is for a column of numbers."""
    table = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        table.add_column(header.lstrip(">"), justify="right" if ">" in header else "left", overflow="fold")
    return table


def blocks_for(console: Console) -> str:
    return "#." if console.options.ascii_only else "█░"


def bar(part: float, whole: float, blocks: str, width: int = _BAR, colour: str = "cyan") -> Text:
    """Draws a bar that is empty only if nothing is used, and full only if nothing is left."""
    filled = 0 if not part else width if part >= whole else min(width - 1, math.ceil(part * width / whole))
    return Text.assemble((blocks[0] * filled, colour), (blocks[1] * (width - filled), "dim"))


def _state(gpu: GpuRow) -> Text:
    if not gpu.healthy:
        return Text("unhealthy", "red")
    if gpu.unavailable == CORDONED:
        return Text(CORDONED, "yellow")
    return Text("withheld", "yellow") if gpu.unavailable else Text(gpu.pool)


def _gpus(report: Report, blocks: str) -> Table:
    table = _table(">GPU", "Model", ">NUMA", "Memory allocated", ">GiB", ">Compute", "Pool")
    for gpu in report.gpus:
        table.add_row(
            str(gpu.index),
            plain(gpu.name.removeprefix("NVIDIA ")[:15]),
            "?" if gpu.numa is None else str(gpu.numa),
            bar(gpu.assigned_bytes, gpu.allocatable_bytes, blocks),
            f"{in_gib(gpu.assigned_bytes)}/{in_gib(gpu.allocatable_bytes)}" if gpu.allocatable_bytes else "-",
            f"{gpu.assigned_percent}%",
            _state(gpu),
        )
    return table


def _numa(report: Report, blocks: str) -> Table:
    table = _table(">NUMA", "Host memory allocated", ">GiB", ">Pods")
    for node in report.numa:
        if node.allocatable_bytes or node.assigned_bytes:
            table.add_row(
                str(node.id),
                bar(node.assigned_bytes, node.allocatable_bytes, blocks),
                f"{in_gib(node.assigned_bytes)}/{in_gib(node.allocatable_bytes)}",
                str(sum(node.id in pin.numa for pin in report.pins)),
            )
    return table


def _name(row: PodRow) -> str:
    return f"{row.namespace}/{row.pod}" if row.pod else row.pod_uid


def _limits(limits: InForce | None) -> str:
    if limits is None:
        return "?"
    return "+".join(dict.fromkeys([limits.memory, *({limits.compute} - {Limit.NONE})]))


def _allocations(report: Report) -> Table:
    index = {gpu.uuid: str(gpu.index) for gpu in report.gpus}
    pins = {
        pin.pod_uid: ", ".join(f"{in_gib(size)} on {node}" for node, size in pin.numa.items())
        for pin in report.pins
    }
    table = _table("Pod", "Container", "GPUs", ">GiB each", ">Compute", "Limit", "Host GiB")
    for allocation in sorted(report.grants, key=_name):
        share = allocation.gpus[0]
        table.add_row(
            plain(_name(allocation)),
            plain(allocation.container),
            plain(",".join(index.get(held.uuid, held.uuid) for held in allocation.gpus)),
            "whole" if allocation.whole else in_gib(share.memory_bytes),
            f"{share.percent}%" if share.percent else "-",
            _limits(allocation.limits),
            pins.pop(allocation.pod_uid, ""),
        )
    for pin in sorted(report.pins, key=_name):
        if pin.pod_uid in pins:
            table.add_row(plain(_name(pin)), "", "-", "-", "-", "", pins[pin.pod_uid])
    return table


def _qrm(report: Report) -> Table:
    table = _table("Pod, through QRM", "Container", "Level", "Binding", "NUMA", ">GiB")
    for row in sorted(report.qrm, key=_name):
        table.add_row(
            plain(_name(row)),
            plain(row.container),
            row.qos_level.removesuffix("_cores"),
            "exclusive" if row.numa_exclusive else "bound" if row.numa_binding else "-",
            as_ranges(row.numa_nodes) or "none",
            in_gib(row.quantity_bytes),
        )
    return table


def _notes(report: Report) -> Iterator[tuple[str, str, str]]:
    for waiter in report.waiting:
        yield "Pending", "yellow", f"{_name(waiter)}: {waiter.reason}"
    if unknown := [str(gpu.index) for gpu in report.gpus if gpu.numa is None]:
        yield (
            "Note",
            "cyan",
            f"The NUMA node of GPU {', '.join(unknown)} is unknown, so local memory is not guaranteed.",
        )
    for gpu in report.gpus:
        if gpu.memory_numa is not None and not gpu.local:
            text = f"NUMA node {gpu.numa} has no host memory, so pods on GPU {gpu.index} use"
            yield "Note", "cyan", f"{text} node {gpu.memory_numa}, which is not local."
    for warning in report.warnings:
        yield "Warning", "red", warning
