"""What the conversion rule and the text editor say to each other."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from nearfit.model.errors import NearfitError

Path = tuple[str | int, ...]
"""The keys and indexes that lead from a document's root to one of its values."""


@dataclass(frozen=True, slots=True)
class Note:
    """Something that was rounded or not carried over."""

    at: Path
    text: str


class Unconvertible(NearfitError):
    def __init__(self, at: Path, text: str) -> None:
        super().__init__(text)
        self.at = at


@dataclass(frozen=True, slots=True)
class Change:
    """A change to one map. The map and those above it are created if they are missing."""

    at: Path
    remove: tuple[str, ...] = ()
    put: Mapping[str, int | str] = field(default_factory=dict)
    successors: Mapping[str, str] = field(default_factory=dict)
    """For a removed key, the new key that should take its place, and so its comment."""


def map_at(data: object, at: Path) -> dict[str, Any]:
    """The map at this path. It is empty if something else, or nothing, is there."""
    for step in at:
        if isinstance(data, dict):
            data = data.get(step)
        else:
            data = data[step] if isinstance(data, list) and isinstance(step, int) else None
    return data if isinstance(data, dict) else {}


def text_of(value: object) -> str:
    return "" if value is None else str(value).strip()
