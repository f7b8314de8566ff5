"""The node's state in memory and on disk, and the lock that gives it one writer."""

import contextlib
import fcntl
import logging
import os
import time
from dataclasses import replace
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter

from nearfit.formats import checkpoint
from nearfit.host.files import FileTooLarge, read_bounded, write_atomically
from nearfit.model.allocation import SLICES, WHOLE_GPUS, Source
from nearfit.model.errors import NearfitError
from nearfit.model.machine import Machine
from nearfit.model.state import Allocations, NodeState
from nearfit.runtime.metrics import DurationHistogram

log = logging.getLogger(__name__)

CHECKPOINT = "checkpoint.json"
_SPARE = "checkpoint.spare"


class Busy(NearfitError):
    """Another process is the writer."""


def read_state(state_dir: Path) -> NodeState | None:
    """None if there is no checkpoint."""
    path = state_dir / CHECKPOINT
    try:
        return checkpoint.decode(read_bounded(path))
    except FileNotFoundError:
        return None
    except OSError as error:
        raise NearfitError(
            f"cannot read {path}: {error.strerror}. Check --state-dir and its permissions."
        ) from None
    except checkpoint.NotOurs as error:
        raise checkpoint.NotOurs(
            f"{path} is left untouched: {error}. "
            "Run the release that wrote it, or drain the node and remove the file."
        ) from None
    except (checkpoint.Damaged, FileTooLarge) as error:
        raise checkpoint.Damaged(f"{path} is damaged: {error}") from None


class StateStore:
    """Any thread may read `state`. Only the manager's thread changes it."""

    def __init__(
        self, state_dir: Path, registry: CollectorRegistry | None = None, *, wait: bool = False
    ) -> None:
        """If another process has the lock, it raises Busy, or with `wait` blocks until the lock is free."""
        self._path = state_dir / CHECKPOINT
        self._lock = _lock(state_dir, wait)
        self.damage = ""
        """What was wrong with the checkpoint at start."""
        try:
            self._stored = self._restore()
        except NearfitError:
            self.close()
            raise
        self.restored = self._stored is not None
        self._spare = state_dir / _SPARE
        self.state = self._stored or self._from_spare()
        self._spared: object = None
        writes = Counter(
            "nearfit_checkpoint_writes",
            "Writes of the checkpoint, as ok or error.",
            ["result"],
            registry=registry,
        )
        self._written, self._failed = writes.labels("ok"), writes.labels("error")
        self._write_times = DurationHistogram(
            "nearfit_checkpoint_write_duration_seconds",
            "How long each write of the checkpoint took, with its syncs.",
            registry=registry,
        )

    def _restore(self) -> NodeState | None:
        try:
            return read_state(self._path.parent)
        except checkpoint.Damaged as error:
            aside = self._path.with_name(f"{CHECKPOINT}.damaged-{time.time_ns()}")
            try:
                self._path.rename(aside)
            except OSError as failure:
                raise NearfitError(
                    f"{error}, and cannot be set aside: {failure.strerror}. Make --state-dir writable."
                ) from None
            self.damage = f"{error}. It is kept as {aside.name}, and the state was rebuilt."
            return None

    def _from_spare(self) -> NodeState:
        try:
            spare = checkpoint.decode(read_bounded(self._spare))
        except (OSError, NearfitError):
            return NodeState()
        allocations, imported = _without_other_record(spare)
        count = sum(map(len, allocations.values()))
        log.info("rebuilt the allocations of %d pods from %s", count, self._spare)
        return NodeState(allocations=allocations, imported=imported)

    def _keep_spare(self, state: NodeState, content: bytes) -> None:
        """The spare is not synced: it is for damage to the checkpoint, which a power cut does not cause."""
        if (wanted := _without_other_record(state)) != self._spared:
            with contextlib.suppress(OSError):
                if any(wanted):
                    write_atomically(self._spare, content, durable=False)
                else:
                    self._spare.unlink(missing_ok=True)
                self._spared = wanted

    def close(self) -> None:
        os.close(self._lock)

    def observe(self, machine: Machine) -> None:
        """Takes a new description of the hardware at once, even if the checkpoint cannot be written."""
        if machine != self.state.machine:
            self.state = replace(self.state, machine=machine)

    def commit(self, state: NodeState) -> None:
        """Writes the checkpoint first. If that fails, the state in memory stays as it was."""
        if state is not self._stored and not self._is_stored(state):
            began = time.perf_counter()
            try:
                write_atomically(self._path, content := checkpoint.encode(state), durable=True)
            except OSError as error:
                self._failed.inc()
                # The file may or may not have been replaced.
                self._stored = None
                raise NearfitError(
                    f"cannot write {self._path}: {error.strerror}. Nothing is allocated or released until "
                    "--state-dir is writable and has room."
                ) from None
            self._written.inc()
            self._write_times.observe(time.perf_counter() - began)
            self._keep_spare(state, content)
        self.state = self._stored = state

    def _is_stored(self, state: NodeState) -> bool:
        """A waiter's reason alone is not worth a synced write, and measurements are not stored."""
        old = self._stored
        return old is not None and _stored_part(old) == _stored_part(state)

    def rewrite_if_missing(self) -> None:
        if not self._path.exists():
            self._stored = None


def _stored_part(state: NodeState) -> tuple[object, ...]:
    pods = state.allocations, list(state.waiting), state.unaccounted
    return *pods, state.machine, state.boot_id, state.imported, state.whole_contested


def _without_other_record(state: NodeState) -> tuple[dict[Source, Allocations], str]:
    """What needs the spare. Slices can be rebuilt from their CDI specs, and whole GPUs from the kubelet."""
    spared = {
        source: found for source, found in state.allocations.items() if source not in (SLICES, WHOLE_GPUS)
    }
    return spared, state.imported


def _lock(state_dir: Path, wait: bool) -> int:
    """Locks the directory itself, because a lock file could be deleted and made again under its holder."""
    try:
        state_dir.mkdir(parents=True, exist_ok=True)
        directory = os.open(state_dir, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise NearfitError(
            f"cannot use {state_dir}: {error.strerror}. Check --state-dir and its permissions."
        ) from None
    try:
        fcntl.flock(directory, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(directory)
        raise Busy(f"another nearfit holds {state_dir}") from None
    return directory
