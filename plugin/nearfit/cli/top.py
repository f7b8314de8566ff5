"""`nearfit top`: asks the node plugin or the exporter, and samples the GPUs itself if neither is running."""

import logging
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
from rich.console import Console, Group
from rich.live import Live

from nearfit.cli import service
from nearfit.cli.status_printer import plain
from nearfit.cli.top_printer import top_lines
from nearfit.config.node import NodeSettings
from nearfit.exporter.process_details import ProcessInspector
from nearfit.exporter.routes import Top, top
from nearfit.model.errors import NearfitError
from nearfit.runtime.http import EXPORTER_SOCKET, NODE_SOCKET, ask_socket
from nearfit.runtime.tasks import TaskRunner

_WAIT_FOR_SAMPLES = 5


def fetch_top(state_dir: Path) -> Top | None:
    """Returns None if no node plugin or exporter is running with this state directory."""
    for name in (NODE_SOCKET, EXPORTER_SOCKET):
        try:
            return msgspec.json.decode(ask_socket(state_dir / name, "/top"), type=Top)
        except (FileNotFoundError, ConnectionRefusedError):
            continue
        except PermissionError:
            raise NearfitError(
                f"{state_dir / name} cannot be opened: permission denied. Run as root."
            ) from None
        except (OSError, msgspec.DecodeError) as error:
            raise NearfitError(
                f"{state_dir / name} did not answer ({error}). Is it the same release?"
            ) from None
    return None


def _sample_here(settings: NodeSettings) -> Callable[[], Top]:
    from nearfit.cli.exporter import start_standalone_collector

    logging.disable()
    sampling = service.sample_gpus(settings, TaskRunner())
    collector = start_standalone_collector(settings, sampling, None)
    absent = f"no node or exporter is running with --state-dir {settings.state_dir}"
    if not sampling.source.inventory.devices:
        raise NearfitError(f"{absent}, and no GPU is visible. Start one of them, or set --state-dir.")
    deadline = time.monotonic() + _WAIT_FOR_SAMPLES
    while time.monotonic() < deadline and not all(gpu.samples for gpu in collector.snapshot().gpus):
        time.sleep(0.05)
    inspector = ProcessInspector(settings, sampling.tasks)
    note = f"Sampling directly: {absent}."
    return lambda: top(
        msgspec.structs.replace(snapshot := collector.snapshot(), warnings=[note, *snapshot.warnings]),
        inspector,
    )


def show_top(settings: NodeSettings, *, once: bool, gpu: int | None) -> None:
    first = fetch_top(settings.state_dir)
    ask: Callable[[], Top | None] = (
        (lambda: fetch_top(settings.state_dir)) if first else _sample_here(settings)
    )
    found = first or ask()
    assert found
    indexes = [shown.gpu.index for shown in found.snapshot.gpus]
    if gpu is not None and gpu not in indexes:
        raise NearfitError(f"there is no GPU {gpu}. This node has: {', '.join(map(str, indexes)) or 'none'}.")
    console = Console(highlight=False)
    if once or not console.is_terminal:
        console.print(Group(*top_lines(found, console, gpu)))
        return
    # Exiting through an exception lets rich restore the terminal.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: sys.exit(0))
    with Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            try:
                found, why = ask(), "nearfit has stopped"
            except NearfitError as error:
                found, why = None, str(error)
            lines = top_lines(found, console, gpu, console.height) if found else [plain(f"Waiting: {why}")]
            live.update(Group(*lines), refresh=True)
            time.sleep(1)
