"""`nearfit clear-hold` returns a GPU to service once it has been reset."""

from pathlib import Path

import click

from nearfit.cli.top import fetch_top
from nearfit.host.holds import hold_file, read_holds
from nearfit.model.errors import NearfitError, quote
from nearfit.model.units import GpuUuid, join_ids


def clear_hold(state_dir: Path, name: str) -> None:
    try:
        holds = read_holds(state_dir)
        # A UUID needs no running process, so it also works while nearfit is paused or stuck.
        uuid = next((uuid for uuid in holds if uuid.lower() == name.lower()), None)
        uuid = uuid or _ask_for_held_gpu(state_dir, name, sorted(holds))
        hold_file(state_dir, uuid).unlink(missing_ok=True)
    except OSError as error:
        raise NearfitError(
            f"cannot change the holds in {state_dir}: {error.strerror}. Run as root, and check --state-dir."
        ) from None
    click.echo(
        f"Cleared the hold on {uuid} for Xid {join_ids(holds[uuid].xids)}. "
        "The GPU returns to service unless it has another fault."
    )


def _ask_for_held_gpu(state_dir: Path, name: str, held: list[GpuUuid]) -> GpuUuid:
    """Looks up the GPU in the running process, because the meaning of an index can change."""
    top = fetch_top(state_dir)
    if top is None:
        fix = f"Name a held GPU by its UUID: {', '.join(held)}." if held else "Check --state-dir."
        raise NearfitError(
            f"no node or exporter is running with --state-dir {state_dir}, "
            f"and no hold there is for {quote(name)}. {fix}"
        )
    gpus = [found.gpu for found in top.snapshot.gpus]
    gpu = next((gpu for gpu in gpus if name.lower() in (str(gpu.index), gpu.uuid.lower())), None)
    if gpu is None:
        have = ", ".join(str(gpu.index) for gpu in gpus) or "none"
        raise NearfitError(f"there is no GPU {quote(name)}. Give an index or a UUID. This node has: {have}.")
    if gpu.uuid not in held:
        state = f"It is unhealthy, because {gpu.fault}; 'nearfit top' lists the node's warnings."
        raise NearfitError(
            f"GPU {gpu.index} has no hold to clear. {state if gpu.fault else 'It is healthy.'}"
        )
    return gpu.uuid
