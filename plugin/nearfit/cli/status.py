"""`nearfit status` asks the running plugin for its state, or else reads the plugin's checkpoint."""

import sys
from pathlib import Path

import msgspec

from nearfit.config.host import HostSettings
from nearfit.formats.checkpoint import Damaged
from nearfit.formats.status import Report, report
from nearfit.host.pod_logs import read_names
from nearfit.model.errors import NearfitError
from nearfit.node.manager.store import read_state
from nearfit.runtime.http import NODE_SOCKET, ask_socket


def fetch_report(state_dir: Path, log_root: Path) -> Report:
    try:
        return msgspec.json.decode(ask_socket(state_dir / NODE_SOCKET, "/status"), type=Report)
    except (FileNotFoundError, ConnectionRefusedError):
        cause = "is not running"
    except (OSError, msgspec.DecodeError) as error:
        cause = f"did not answer ({error})"
    try:
        state = read_state(state_dir)
    except Damaged as error:
        raise NearfitError(f"{error}. Start 'nearfit node', which rebuilds it.") from None
    if state is None:
        raise NearfitError(
            f"there is no node state in {state_dir}. Start 'nearfit node', or set --state-dir."
        )
    warning = f"The plugin {cause}. This status comes from its last checkpoint."
    return report(state, read_names(log_root), [warning, *state.overcommitments()], None)


def show_status(settings: HostSettings, *, as_json: bool) -> None:
    found = fetch_report(settings.state_dir, settings.log_root)
    if as_json:
        sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(found)) + b"\n")
        return
    from rich.console import Console

    from nearfit.cli.status_printer import draw

    draw(found, Console())
