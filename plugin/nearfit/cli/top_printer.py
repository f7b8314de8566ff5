"""Prints each GPU's allocations and use for `nearfit top`, in lines of at most 80 columns."""

import time
from collections.abc import Iterator
from typing import NamedTuple

from rich.console import Console
from rich.text import Text

from nearfit.cli.status_printer import bar, blocks_for, plain
from nearfit.exporter.routes import MOST_PROCESSES, Top, heaviest
from nearfit.exporter.snapshot import ContainerUsage, GpuSnapshot, Snapshot
from nearfit.host.gpus import Process
from nearfit.model.limits import Limit
from nearfit.model.units import GIB, in_gib

_WIDTH = 80
_NAME = 35
_BAR = 16
_ALL = 1 << 20
_FEWEST_NOTES = 3


class _Detail(NamedTuple):
    containers: int
    processes: int = 0
    bars: bool = True


_DETAILS = [*(_Detail(_ALL, n) for n in (3, 1, 0)), *(_Detail(n) for n in (5, 2, 1))]
_DETAILS += [_Detail(n, bars=False) for n in (2, 1)]


def top_lines(top: Top, console: Console, only: int | None, height: int | None = None) -> list[Text]:
    """If `height` is given, the least important lines are left out until the rest fit."""
    blocks = blocks_for(console)
    gpus = [found for found in top.snapshot.gpus if only in (None, found.gpu.index)]
    notes = [line for text in top.snapshot.warnings for line in plain(text, "yellow").wrap(console, _WIDTH)]
    header = _line("GPU, container, process", "GiB used", "alloc", "Busy", "alloc", "Limit", "reverse")
    for detail in ([] if only is None else [_Detail(_ALL, MOST_PROCESSES)]) + _DETAILS:
        body = [line for found in gpus for line in _gpu(found, top, blocks, detail)]
        body += _numa(top.snapshot, blocks)
        if height is None or 1 + len(body) + len(notes) <= height:
            break
    if height is not None:
        notes = notes[: max(_FEWEST_NOTES, height - 1 - len(body))]
        if len(body) > (room := max(1, height - 1 - len(notes))):
            body = [*body[: room - 1], Text("The rest does not fit. Use --gpu INDEX or --once.", "dim")]
    lines = [header, *body, *notes]
    for line in lines:
        line.rstrip()
        line.truncate(min(_WIDTH, console.width), overflow="crop")
    return lines


def _size(size: float | None) -> str:
    return "?" if size is None else f"{size / GIB:.1f}"


def _percent(ratio: float | None) -> str:
    return "?" if ratio is None else f"{ratio:.0%}"


def _line(
    name: str, used: str, allocated: str, busy: str, share: str, note: str = "", style: str = ""
) -> Text:
    label = plain(name)
    if label.cell_len > _NAME:
        # The start of a name shows its owner, and the end distinguishes it from similar names.
        label = Text(f"{label.plain[: _NAME - 16]}~{label.plain[-15:]}")
    label.truncate(_NAME, overflow="crop", pad=True)
    return Text.assemble(label, f" {used:>8} {allocated:>6} {busy:>5} {share:>6}  {note:<14}", style=style)


def _bars(title: str, blocks: str, whole: float, *halves: tuple[float | None, str]) -> Text:
    (allocated, allocated_text), (used, used_text) = halves
    colour = "red" if used and allocated and used > allocated else "green"
    return Text.assemble(
        f"  {title:<9}alloc ",
        bar(allocated or 0, whole, blocks, _BAR),
        f" {allocated_text:<11} used ",
        bar(used or 0, whole, blocks, _BAR, colour),
        f" {used_text}",
    )


def _title(found: GpuSnapshot) -> Text:
    gpu, values = found.gpu, found.values
    facts = [gpu.name.removeprefix("NVIDIA ")[:24], "NUMA ?" if gpu.numa is None else f"NUMA {gpu.numa}"]
    units = {"temperature_celsius": "C", "power_watts": "W"}
    facts += [f"{values[key]:.0f} {unit}" for key, unit in units.items() if key in values]
    title = Text.assemble((f"GPU {gpu.index}  ", "bold"), plain("  ".join(facts)))
    if gpu.fault:
        title.append("  UNHEALTHY", "bold red")
    elif not values:
        age = "yet" if found.taken is None else f"for {time.monotonic() - found.taken:.0f} s"
        title.append(f"  no sample {age}", "bold yellow")
    return title


def _gpu(found: GpuSnapshot, top: Top, blocks: str, detail: _Detail) -> Iterator[Text]:
    used, busy = found.values.get("memory_used_bytes"), found.values.get("utilization_ratio")
    if not found.containers and not found.unresolved and not busy and (used or 0) < GIB:
        yield _title(found) + Text("  idle" if found.values else "", "dim")
        return
    size, assigned = found.gpu.allocatable or found.gpu.memory or 0, found.memory_assigned
    most_containers, processes, bars = detail
    hidden = len(found.containers) - most_containers
    summary = f"  {_size(used)} GiB  {_percent(busy)}" + (f"  +{hidden} more" if hidden > 0 else "")
    yield _title(found) + Text("" if bars else summary)
    if size and bars:
        allocated = f"{'?' if assigned is None else in_gib(assigned)}/{in_gib(size)}"
        yield _bars("GiB", blocks, size, (assigned, allocated), (used, _size(used)))
    if bars:
        share = found.compute_assigned
        yield _bars("compute", blocks, 1, (share, _percent(share)), (busy, _percent(busy)))

    def weight(container: ContainerUsage) -> tuple[bool, float]:
        return container.is_over, max((container.memory_used or 0) / size if size else 0, container.busy or 0)

    for container in sorted(found.containers, key=weight, reverse=True)[:most_containers]:
        yield _container(container)
        shown = heaviest(container.processes)[:processes]
        yield from (_process(process, top) for process in shown)
        if shown and len(container.processes) > len(shown):
            yield Text(f"    and {len(container.processes) - len(shown)} more processes", "dim")
    if hidden > 0 and bars:
        yield Text(f"  and {hidden} more containers; see --gpu {found.gpu.index}", "dim")
    if found.unresolved and bars:
        memory = sum(process.memory or 0 for process in found.unresolved)
        yield _line(f"  ({len(found.unresolved)} PIDs not found)", _size(memory), "", "", "", style="dim")


def _process(process: Process, top: Top) -> Text:
    """A process has no allocation or limit, so its use of the host takes the place of those columns."""
    name = f"    {process.pid} {top.names.get(process.pid, '')}"
    busy, details = None if process.busy is None else process.busy / 100, top.details.get(process.pid)
    line = _line(
        f"{name} ({details.user})" if details else name,
        _size(process.memory),
        "",
        _percent(busy),
        "",
        style="dim",
    )
    if details:
        cpu = None if details.cpu_percent is None else details.cpu_percent / 100
        line.rstrip()
        line.append(f" CPU{_percent(cpu):>6} RSS{_size(details.resident_bytes):>6}Gi")
    return line


def _container(container: ContainerUsage) -> Text:
    ref = container.ref
    parts = [ref.namespace, ref.pod or ref.pod_uid[:8], ref.container]
    name = "/".join(filter(None, parts)) or "(outside any pod)"
    note, style = (
        "" if not container.limits or container.limits.memory is Limit.NONE else str(container.limits.memory),
        "",
    )
    if container.is_over:
        note, style = f"OVER {note}", "bold red"
    elif container.is_allocated is False:
        note, style = "NO ALLOCATION", "yellow"
    allocated = "-" if container.memory_limit is None else in_gib(container.memory_limit)
    allocated = "whole" if container.limits and container.limits.memory is Limit.DEVICE else allocated
    share = _percent(container.compute_assigned) if container.compute_assigned else "-"
    return _line(
        f"  {name}", _size(container.memory_used), allocated, _percent(container.busy), share, note, style
    )


def _numa(snapshot: Snapshot, blocks: str) -> Iterator[Text]:
    for node in snapshot.numa:
        if node.offers_memory:
            size = node.total if node.allocatable is None else node.allocatable
            allocated = f"{'-' if node.assigned is None else in_gib(node.assigned)}/{in_gib(size)}"
            used = (
                sum(pod.used.get(node.id, 0) for pod in snapshot.pods)
                if snapshot.sources["cgroups"]
                else None
            )
            line = _bars("", blocks, size, (node.assigned, allocated), (used, _size(used)))
            yield Text.assemble((f"NUMA {node.id}".ljust(10), "bold"), line[10:])
