"""Writes nearfit's CDI specs, and reads those of other programs."""

import contextlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from nearfit.host.files import list_names, read_bounded, write_atomically
from nearfit.model.errors import NearfitError

VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"
GPU_UUIDS = "NEARFIT_GPU_UUIDS"
OUR_PREFIX = "nearfit-"
# This is the oldest CDI version that lets a name start with a digit. Early releases of containerd 1.7 know no
# newer one.
OLDEST_VERSION = "0.5.0"

Edits = dict[str, Any]


class Device(msgspec.Struct, rename="camel"):
    name: str
    container_edits: Edits = {}


class Spec(msgspec.Struct, rename="camel", omit_defaults=True):
    cdi_version: str
    kind: str
    devices: list[Device]
    container_edits: Edits | None = None


class _DeviceNode(msgspec.Struct, rename="camel"):
    path: str
    host_path: str = ""
    major: int = 0
    minor: int = 0


class _Mount(msgspec.Struct, rename="camel"):
    host_path: str
    container_path: str
    options: list[str] | None = None


class _Hook(msgspec.Struct):
    path: str


class _Shape(msgspec.Struct, rename="camel"):
    """The fields of container edits that nearfit reads. Other fields are copied unchanged."""

    env: list[str] | None = None
    device_nodes: list[_DeviceNode] | None = None
    mounts: list[_Mount] | None = None
    hooks: list[_Hook] | None = None


def environment(edits: Edits) -> dict[str, str]:
    return {name: value for name, _, value in (str(line).partition("=") for line in edits.get("env") or [])}


def merge(parts: Iterable[Edits], env: Mapping[str, str]) -> Edits:
    """Combines container edits without duplicates. Variables in `env` override those of the parts."""
    merged: Edits = {}
    variables: dict[str, str] = {}
    for part in parts:
        variables |= environment(part)
        for key, value in part.items():
            if isinstance(value, list):
                merged[key] = [*merged.get(key, []), *(v for v in value if v not in merged.get(key, []))]
            else:
                merged[key] = value
    return merged | {"env": [f"{name}={value}" for name, value in (variables | dict(env)).items()]}


def write_spec(path: Path, spec: Spec) -> None:
    content = msgspec.json.encode(spec)
    with contextlib.suppress(OSError, NearfitError):
        if read_bounded(path) == content:
            return
    try:
        if not os.path.isdir(path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content, durable=False)
    except OSError as error:
        raise NearfitError(f"cannot write {path}: {error.strerror}. Mount --cdi-dir writable.") from None


def read_spec(path: Path) -> Spec:
    try:
        content = read_bounded(path)
        spec: Spec = (msgspec.json if path.suffix == ".json" else msgspec.yaml).decode(content, type=Spec)
        for edits in (spec.container_edits or {}, *(device.container_edits for device in spec.devices)):
            msgspec.convert(edits, _Shape)
    except (OSError, msgspec.DecodeError, UnicodeError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise NearfitError(f"{path} is not a readable CDI spec ({cause}). Generate it again.") from None
    return spec


class OtherSpecs:
    """The specs that other programs wrote. Later directories win, as they do in the runtime."""

    def __init__(self, directories: Sequence[Path]) -> None:
        self._directories = directories
        self._cache: dict[Path, tuple[tuple[int, int], Spec | NearfitError]] = {}

    def of_kind(self, kind: str) -> dict[Path, Spec]:
        """Returns the specs of this kind, as they were at the last refresh."""
        return {p: s for p, (_, s) in self._cache.items() if isinstance(s, Spec) and s.kind == kind}

    def faults(self) -> list[str]:
        return [str(spec) for _, spec in self._cache.values() if isinstance(spec, NearfitError)]

    def has_changed(self) -> bool:
        """Whether a spec that the last refresh found has changed. This check does not notice new files."""
        return any(_stamp(path) != stamp for path, (stamp, _) in self._cache.items())

    def refresh(self) -> None:
        fresh = {}
        for directory in self._directories:
            names = (name for name in list_names(directory) if not name.startswith(OUR_PREFIX))
            for path in sorted(directory / name for name in names if name.endswith((".json", ".yaml"))):
                if stamp := _stamp(path):
                    known = self._cache.get(path)
                    fresh[path] = known if known and known[0] == stamp else (stamp, _read_or_fault(path))
        self._cache = fresh


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    except OSError:
        return 0, 0  # Reading the file will fail too, and that error is reported.
    return status.st_ctime_ns, status.st_size


def _read_or_fault(path: Path) -> Spec | NearfitError:
    try:
        return read_spec(path)
    except NearfitError as error:
        return error


def newest(versions: Iterable[str]) -> str:
    return max([OLDEST_VERSION, *versions], key=lambda v: [int(n) for n in re.findall("[0-9]+", v)])
