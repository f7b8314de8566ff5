"""Keeps GPUs out of service until they have been reset. Each hold is a file in the state directory.

The file outlasts the process, and `nearfit clear-hold` ends a hold by removing it.
"""

import contextlib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import msgspec

from nearfit.config.host import HealthSettings
from nearfit.host.files import list_names, read_bounded, write_atomically
from nearfit.host.procfs import boot_id
from nearfit.host.sysfs import driver_load_id
from nearfit.model.errors import NearfitError
from nearfit.model.units import GpuUuid

_DIRECTORY = "holds"


class DriverLoad(msgspec.Struct, frozen=True):
    """Identifies one load of NVIDIA's kernel module. A field that could not be read is empty."""

    boot_id: str
    module: str
    version: str

    def differs_from(self, other: "DriverLoad") -> bool:
        pairs = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True)
        return any(ours and theirs and ours != theirs for ours, theirs in pairs)


class Hold(msgspec.Struct, frozen=True):
    xids: frozenset[int]
    driver: DriverLoad


def hold_file(state_dir: Path, uuid: GpuUuid) -> Path:
    return state_dir / _DIRECTORY / f"{uuid}.json"


def read_holds(state_dir: Path) -> dict[GpuUuid, Hold]:
    found = {}
    for name in list_names(state_dir / _DIRECTORY):
        uuid = GpuUuid(name.removesuffix(".json"))
        # Only a power cut damages a file, and the reboot has ended that hold.
        with contextlib.suppress(FileNotFoundError, NearfitError, ValueError):
            found[uuid] = msgspec.json.decode(read_bounded(hold_file(state_dir, uuid)), type=Hold)
    return found


class Holds:
    """The current holds. While there are none, no file is accessed after the first read."""

    def __init__(self, settings: HealthSettings, *, read_only: bool) -> None:
        self._settings, self._read_only = settings, read_only
        self._unsaved: dict[GpuUuid, str] = {}
        """The holds that are not saved yet, each with the error of its last write."""

    @cached_property
    def _holds(self) -> dict[GpuUuid, Hold]:
        """Reads the files at first use, because an old instance may change them while it has the lock."""
        try:
            return read_holds(self._settings.state_dir)
        except OSError:
            return {}  # A user other than root may sample the GPUs, but not read the state directory.

    def xids(self) -> dict[GpuUuid, frozenset[int]]:
        ignored = self._settings.ignored_xids
        return {uuid: codes for uuid, hold in self._holds.items() if (codes := hold.xids - ignored)}

    def add(self, uuid: GpuUuid, code: int, driver_version: str) -> None:
        known = self._holds[uuid].xids if uuid in self._holds else frozenset()
        if code not in known:
            self._holds[uuid] = Hold(known | {code}, self._current_load(driver_version))
            self._save(uuid)

    def end(self, uuid: GpuUuid) -> None:
        del self._holds[uuid]
        self._unsaved.pop(uuid, None)
        if not self._read_only:
            with contextlib.suppress(OSError):
                hold_file(self._settings.state_dir, uuid).unlink()

    def refresh(self, driver_version: str) -> None:
        """Drops the holds that a reboot, a driver reload or `clear-hold` ended, and retries failed writes."""
        if not self._holds:
            return
        load, state_dir = self._current_load(driver_version), self._settings.state_dir
        try:
            files = set((state_dir / _DIRECTORY).iterdir())
        except OSError:
            # `clear-hold` leaves the directory in place, so a missing directory ends no hold.
            files = set()
            self._unsaved = dict.fromkeys(self._holds, "")
        for uuid, hold in list(self._holds.items()):
            cleared = uuid not in self._unsaved and hold_file(state_dir, uuid) not in files
            if cleared or hold.driver.differs_from(load):
                self.end(uuid)
            elif uuid in self._unsaved:
                self._save(uuid)

    def warnings(self) -> Iterator[str]:
        for uuid, reason in self._unsaved.items():
            if reason:
                yield (
                    f"The hold on {uuid} cannot be saved: {reason}. A restart would lose it, and "
                    "'nearfit clear-hold' cannot end it. Make --state-dir writable."
                )

    def _current_load(self, version: str) -> DriverLoad:
        return DriverLoad(boot_id(self._settings.proc_root), driver_load_id(self._settings.sys_root), version)

    def _save(self, uuid: GpuUuid) -> None:
        self._unsaved[uuid] = ""
        if self._read_only:
            return
        file = hold_file(self._settings.state_dir, uuid)
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(file, msgspec.json.encode(self._holds[uuid]), durable=False)
        except OSError as error:
            self._unsaved[uuid] = str(error.strerror)
        else:
            del self._unsaved[uuid]
