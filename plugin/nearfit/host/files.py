"""Reads and writes files that other programs use at the same time."""

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Generic, TypeVar
from urllib.parse import quote

from nearfit.model.errors import NearfitError
from nearfit.model.units import MIB

LARGEST_FILE = 64 * MIB
_COARSEST_TIME = 2

_Value = TypeVar("_Value")


class FileTooLarge(NearfitError):
    pass


def read_bounded(path: Path) -> bytes:
    with open(path, "rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_size > LARGEST_FILE:
            raise FileTooLarge(f"{path} is over the limit of {LARGEST_FILE // MIB} MiB")
        return file.readall()


def write_atomically(path: Path, content: bytes, *, durable: bool) -> None:
    """Readers see the old content or the new. With `durable`, the new also survives a power cut."""
    parent, name = os.path.split(path)
    draft = f"{parent}/.{name}.tmp"
    try:
        with open(draft, "wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(draft, path)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise
    if durable:
        # A power cut can undo the rename until the directory is synced.
        directory = os.open(parent, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)


def require_writable(directory: Path, flag: str) -> Path:
    """Checks and returns the directory, or its nearest existing parent if it has yet to be created."""
    there = next(place for place in (directory, *directory.parents) if os.path.exists(place))
    if not there.is_dir() or not os.access(there, os.W_OK):
        raise NearfitError(
            f"{there} is not a writable directory. Run as root, and check {flag} and its mount."
        )
    return there


def list_names(directory: Path | str) -> list[str]:
    """Returns an empty list if the directory does not exist."""
    try:
        return os.listdir(directory)
    except (FileNotFoundError, NotADirectoryError):
        return []


def parse_new_names(
    names: Iterable[str], known: Mapping[str, _Value], parse: Callable[[str], _Value]
) -> dict[str, _Value]:
    """Maps each name to its value, and parses only those that are not in `known`, the previous result."""
    return {name: known[name] if name in known else parse(name) for name in names}


class Listing:
    """Caches a directory's listing until the directory changes.

    It cannot be used for cgroups, whose directories do not update their timestamps.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._stamp: tuple[int, int] | None = None
        self._names: list[str] = []

    def names(self) -> list[str]:
        try:
            status = os.stat(self._directory)
        except (FileNotFoundError, NotADirectoryError):
            return []
        if (stamp := (status.st_ino, status.st_ctime_ns)) != self._stamp:
            # Two changes in quick succession can share a timestamp, so a recent one is not trusted.
            is_settled = time.time() - status.st_ctime > _COARSEST_TIME
            self._names, self._stamp = list_names(self._directory), stamp if is_settled else None
        return self._names


def grpc_address(path: Path) -> str:
    """Returns the address of a Unix socket. The path is quoted because gRPC reads it as a URI."""
    return f"unix:{quote(os.fsencode(path))}"


class ParsedFile(Generic[_Value]):
    """A file that is parsed again only when its content changes.

    The bytes are compared, because two quick rewrites can have the same size, inode and timestamp.
    """

    def __init__(self, path: Path, parse: Callable[[bytes], _Value]) -> None:
        self.path = path
        self._parse = parse
        self._last: tuple[bytes, _Value] | None = None

    def read(self) -> _Value | None:
        """Returns None if the file does not exist."""
        try:
            content = read_bounded(self.path)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise NearfitError(f"cannot read {self.path}: {error.strerror}. Check its mount.") from None
        if self._last is None or self._last[0] != content:
            self._last = content, self._parse(content)
        return self._last[1]
