"""Importing the allocations in Katalyst's memory_plugin_state. We never write that file."""

import hashlib
import logging
from dataclasses import replace
from pathlib import Path

from nearfit.config.qrm import QrmSettings
from nearfit.host.files import read_bounded
from nearfit.model.allocation import Allocation
from nearfit.model.errors import NearfitError, quote
from nearfit.model.qrm import Entries, Entry, Level, Role
from nearfit.model.units import NumaId, PodUid
from nearfit.node.frontends.qrm import katalyst_format as file
from nearfit.node.manager.transaction import Transaction
from nearfit.placement.qrm import names
from nearfit.placement.qrm.sets import entries_of

log = logging.getLogger(__name__)

_OR_DO_WITHOUT = "or set --katalyst-state=none and drain the node"


def take_over(transaction: Transaction, settings: QrmSettings) -> None:
    """Each version of the file is imported once, so a pod that has ended since does not come back."""
    path = settings.katalyst_state
    if path is None or (content := _read(path)) is None:
        return
    if (digest := hashlib.sha256(content).hexdigest()) == transaction.state.imported:
        return
    theirs = _entries(path, content, skip_corruption=settings.skip_memory_state_corruption)
    log.info("imported %d pods from %s", len(theirs), path, extra={"event": "Imported"})
    for pod, entries in theirs.items():
        # Either record may be the newer one. Keeping the larger charge oversells nothing.
        if _charge(entries) >= _charge(entries_of(transaction.state, pod)):
            transaction.restore(Allocation.of_qrm(pod, entries))
    transaction.set_imported(digest)


def _charge(entries: Entries) -> int:
    return sum(sum(entry.charges.values()) for entry in entries.values())


def _read(path: Path) -> bytes | None:
    try:
        return read_bounded(path)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise NearfitError(f"cannot read {path}: {error.strerror}. Fix that, {_OR_DO_WITHOUT}.") from None


def _entries(path: Path, content: bytes, *, skip_corruption: bool) -> dict[PodUid, Entries]:
    try:
        state = file.decode(content)
        doubt = "its checksum does not match" if state.checksum != file.checksum(state) else ""
        pods = (state.pod_resource_entries or {}).get(names.MEMORY) or {}
        found = {PodUid(pod): _pod(containers or {}) for pod, containers in pods.items()}
    except NearfitError as error:
        raise NearfitError(
            f"{path} is not Katalyst's memory state: {error}. Restore it, {_OR_DO_WITHOUT}."
        ) from None
    if state.policy != "dynamic":
        doubt = f"its policy is {quote(state.policy)}, and not 'dynamic'"
    if doubt and not skip_corruption:
        raise NearfitError(
            f"{path} is not imported: {doubt}. "
            f"Pass --skip-memory-state-corruption to trust it, {_OR_DO_WITHOUT}."
        )
    if doubt:
        log.warning("%s is imported although %s", path, doubt)
    return {pod: entries for pod, entries in found.items() if entries}


def _pod(containers: file.Containers) -> Entries:
    """Katalyst can charge several of a pod's containers. The one with the most keeps its charge."""
    entries = {name: _entry(found) for name, found in containers.items() if name and found}
    charged = sorted(
        (name for name in entries if entries[name].charges), key=lambda name: _charge({name: entries[name]})
    )
    return entries | {name: replace(entries[name], quantity=0, charges={}) for name in charged[:-1]}


def _entry(found: file.Allocation) -> Entry:
    annotations = found.annotations or {}
    level = found.qos_level or annotations.get(names.LEVEL, Level.SHARED)
    if level not in tuple(Level):
        raise NearfitError(f"the QoS level {quote(level)} is unknown")
    binding = annotations.get(names.BINDING) == "true"
    entry = Entry(
        found.pod_namespace,
        found.pod_name,
        Role.SIDECAR if found.container_type in ("SIDECAR", "EPHEMERAL") else Role.MAIN,
        Level(level),
        binding,
        binding and annotations.get(names.EXCLUSIVE) == "true",
        found.aggregated_quantity,
        follows_spec=level == Level.SHARED
        and not (annotations.get(names.TOTAL) or annotations.get(names.RESIZING)),
        knobs={name: info.knob() for name, info in (found.extra_control_knob_info or {}).items()},
    )
    if not entry.is_bound or entry.role is Role.SIDECAR:
        return entry
    sizes = dict.fromkeys(file.nodes(found) or (), 0) | (found.topology_aware_allocations or {})
    return replace(entry, charges={NumaId(node): size for node, size in sorted(sizes.items())})
