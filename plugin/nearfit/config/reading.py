"""Reads a file that the user names, up to a size limit."""

from pathlib import Path

from nearfit.model.errors import NearfitError, quote
from nearfit.model.units import MIB

LARGEST_FILE = MIB


def read_up_to(path: Path, size: int, what_to_check: str) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise NearfitError(
            f"cannot read {quote(str(path))}: {error.strerror}. Check {what_to_check}."
        ) from None


def read_small(path: Path, flag: str) -> bytes:
    content = read_up_to(path, LARGEST_FILE + 1, flag)
    if len(content) > LARGEST_FILE:
        raise NearfitError(f"{path}: it is over the limit of 1 MiB. Is it the right file?")
    return content
