"""`nearfit simulate` replays a trace under each policy, and prints a report."""

import csv
import json
import statistics
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from nearfit.cli.plot import plot
from nearfit.model.errors import NearfitError, quote
from nearfit.simulation.replay import Order, Outcome, Placement, replay, shuffled
from nearfit.simulation.trace import MILLI, capacity, read_nodes, read_pods

_FIRST_SEED = 42
_FULL = 100

_Json = dict[str, Any]


def run_simulation(
    files: tuple[Path, Path],
    policies: Sequence[str],
    seeds: int,
    load: int,
    placements: Path | None,
    *,
    as_json: bool,
) -> None:
    """With no seeds, nodes and pods keep the order of their files."""
    trace = Order(read_nodes(files[0]), read_pods(files[1]))
    if placements and placements.is_file() and any(map(placements.samefile, files)):
        raise NearfitError("--placements names an input, which would be lost. Name another file.")
    models = {gpu.name for node in trace.nodes if node.state for gpu in node.state.machine.gpus}
    if unmatched := [pod.name for pod in trace.pods if pod.models and not pod.models & models]:
        print(
            f"nearfit: no node has a model that {quote(unmatched[0])} allows. Such pods are dropped.",
            file=sys.stderr,
        )
    orders = [shuffled(trace, _FIRST_SEED + n, load) for n in range(seeds)] or [trace]
    outcomes: dict[str, list[Outcome]] = {policy: [] for policy in policies}
    errors = Console(stderr=True)
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as progress:
        task = progress.add_task("", total=len(outcomes) * sum(len(order.pods) for order in orders))
        for policy, runs in outcomes.items():
            progress.update(task, description=policy)
            for order in orders:
                placed = []
                for placement in replay(order, policy):
                    placed.append(placement)
                    progress.advance(task)
                runs.append(Outcome.of(order.nodes, placed))
    if placements:
        _write(placements, placed)
    report = {
        "nodes": len(trace.nodes),
        "gpus": capacity(trace.nodes) // MILLI,
        "pods": len(trace.pods),
        "seeds": seeds,
        "policies": {policy: _summary(runs) for policy, runs in outcomes.items()},
    }
    print(json.dumps(report, indent=2)) if as_json else _show(report)


def _write(path: Path, placed: Iterable[Placement]) -> None:
    try:
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(("name", "node", "gpus"))
            writer.writerows((pod.name, node, ";".join(map(str, gpus))) for pod, node, gpus in placed)
    except OSError as error:
        raise NearfitError(
            f"cannot write {quote(str(path))}: {error.strerror}. Check --placements."
        ) from None


def _summary(runs: Sequence[Outcome]) -> _Json:
    finals = [run.final for run in runs]
    offered = sum((run.offered for run in runs), Counter[int]())
    loads = sorted({load for run in runs for load in run.curve})
    return {
        "allocated_percent": statistics.fmean(finals),
        "standard_deviation": statistics.stdev(finals) if len(runs) > 1 else None,
        "allocated_percent_by_load": {load: statistics.fmean(run.at(load) for run in runs) for load in loads},
        "pods_by_gpus": {
            gpus: {"offered": offered[gpus], "placed": sum(run.placed[gpus] for run in runs)}
            for gpus in sorted(offered)
        },
    }


def _show(report: _Json) -> None:
    console, policies = Console(highlight=False, markup=False), report["policies"]
    order = f"the mean of {report['seeds']} random orders" if report["seeds"] > 1 else "one random order"
    console.print(
        f"Nodes: {report['nodes']:,}. GPUs: {report['gpus']:,}. Pods: {report['pods']:,}, "
        f"{order if report['seeds'] else 'as listed'}.\n"
    )
    console.print(_table(policies), "", sep="")
    curves = {policy: found["allocated_percent_by_load"] for policy, found in policies.items()}
    console.print(plot(curves, "Load, % of all GPUs", "GPU allocated, %", console.width))


def _table(policies: Mapping[str, _Json]) -> Table:
    largest = max(next(iter(policies.values()))["pods_by_gpus"], default=0)
    table = Table("Policy", box=None, pad_edge=False)
    for title in (
        "GPU allocated\nat 100% load",
        "\nat the end",
        "Pods\nplaced",
        f"{largest}-GPU pods\nplaced",
    ):
        table.add_column(title, justify="right")
    for policy, found in policies.items():
        curve, pods, deviation = (
            found["allocated_percent_by_load"],
            found["pods_by_gpus"],
            found["standard_deviation"],
        )
        reached = [load for load in curve if load <= _FULL] if max(curve, default=0) >= _FULL else []
        table.add_row(
            policy,
            f"{curve[reached[-1]]:.2f}%" if reached else "-",
            f"{found['allocated_percent']:.2f}%" + ("" if deviation is None else f" (sd {deviation:.2f})"),
            _placed(pods.values()),
            _placed(pods[gpus] for gpus in pods if gpus == largest),
        )
    return table


def _placed(counts: Iterable[Mapping[str, int]]) -> str:
    total = sum(map(Counter, counts), Counter[str]())
    return f"{total['placed'] / total['offered']:.1%}" if total["offered"] else "-"
