"""Parsers for the values of settings. Each error says what is wrong and shows a valid value."""

import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from nearfit.model.errors import NearfitError, quote
from nearfit.model.quantities import parse_size
from nearfit.model.units import LARGEST_XID, GpuUuid, NumaId
from nearfit.model.xids import HARMLESS

_DURATION_PART = re.compile(r"([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20}) ?(ms|s|m|h|$)")
_SECONDS = {"ms": 0.001, "s": 1, "": 1, "m": 60, "h": 3600}
_KEY = r"([a-z0-9.-]{1,253}/)?[A-Za-z0-9][A-Za-z0-9._-]{0,62}"
_MOST_SIMULATED_GPUS = 64
_MOST_LABELS = 32


def _items(text: str) -> list[str]:
    return [item for item in map(str.strip, text.split(",")) if item]


def _is_index(text: str) -> bool:
    return re.fullmatch("[0-9]{1,5}", text) is not None


def sizes(text: str) -> tuple[int, ...]:
    items = _items(text)
    if len(items) > _MOST_SIMULATED_GPUS:
        raise NearfitError(f"it lists {len(items)} sizes. List at most {_MOST_SIMULATED_GPUS}.")
    return tuple(map(parse_size, items))


def duration(least: float, most: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        text = text.strip()
        if not text or len(text) > 64 or _DURATION_PART.sub("", text):
            raise NearfitError(f"{quote(text)} is not a duration. Write one such as 500ms, 1s or 5m.")
        seconds = sum(float(number) * _SECONDS[unit] for number, unit in _DURATION_PART.findall(text))
        if not least <= seconds <= most:
            raise NearfitError(f"{quote(text)} is out of range. Write from {least:g}s to {most:g}s.")
        return seconds

    return parse


def choice(*known: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        word = text.strip().lower()
        if word not in known:
            raise NearfitError(f"{quote(text)} is unknown. Write {' or '.join(known)}.")
        return word

    return parse


def choices(*known: str) -> Callable[[str], frozenset[str]]:
    return lambda text: frozenset(map(choice(*known), _items(text) or [""]))


def switch(text: str) -> bool:
    word = text.strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise NearfitError(f"{quote(text)} is unknown. Write true or false.")
    return word in ("true", "yes", "on", "1")


def label_keys(text: str) -> Mapping[str, str]:
    """Maps each pod label key to the name of the metric label that exports it."""
    found: dict[str, str] = {}
    for key in dict.fromkeys(_items(text)):
        if not re.fullmatch(_KEY, key):
            raise NearfitError(
                f"{quote(key)} is not a label's key. Write keys such as team,example.com/owner."
            )
        name = "label_" + re.sub("[^a-z0-9]", "_", re.sub("(?<=[a-z0-9])(?=[A-Z])", "_", key).lower())
        if name in found.values():
            raise NearfitError(f"{quote(key)} and another key would both be exported as {name}. Keep one.")
        found[key] = name
        if len(found) > _MOST_LABELS:
            raise NearfitError(f"it lists over {_MOST_LABELS} keys. Keep those that you group by.")
    return found


def keys(text: str) -> tuple[str, ...]:
    for key in (found := tuple(dict.fromkeys(_items(text)))):
        if not re.fullmatch(_KEY, key):
            raise NearfitError(f"{quote(key)} is not a key. Write keys such as team,example.com/owner.")
    return found


def pairs(text: str) -> Mapping[str, str]:
    found: dict[str, str] = {}
    for item in _items(text):
        key, equals, value = map(str.strip, item.partition("="))
        if not equals or not key or key in found:
            raise NearfitError(
                f"{quote(item)} is not a new key and its value. Write such as numa_exclusive=true."
            )
        found[key] = value.lower() if value.lower() in ("true", "false") else value
    return found


def xids(text: str) -> frozenset[int]:
    items = [item.lower() for item in _items(text)]
    if items in (["none"], ["all"]):
        return frozenset(range(LARGEST_XID + 1 if items == ["all"] else 0))
    numbers = [item for item in items if item != "catalog"]
    for item in numbers:
        if not _is_index(item) or int(item) > LARGEST_XID:
            raise NearfitError(
                f"{quote(item)} is not an Xid. Write none, all, or a list such as 13,31 or catalog,109."
            )
    return frozenset(map(int, numbers)).union(HARMLESS if "catalog" in items else ())


def optional_duration(least: float, most: float) -> Callable[[str], float | None]:
    def parse(text: str) -> float | None:
        is_off = text.strip().lower() in ("none", "off", "false", "0", "0s")
        return None if is_off else duration(least, most)(text)

    return parse


def optional_path(text: str) -> Path | None:
    return None if text == "none" else path(text)


def path(text: str) -> Path:
    if not text or "\0" in text:
        raise NearfitError(f"{quote(text)} is not a path. Name a directory.")
    # File names are bytes. If the locale cannot encode this name, its UTF-8 bytes are used.
    if sys.getfilesystemencoding() == "ascii":
        text = os.fsdecode(text.encode(errors="surrogateescape"))
    return Path(text).absolute()


def paths(text: str) -> tuple[Path, ...]:
    return tuple(map(path, _items(text)))


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def address(text: str) -> Address:
    host, _, port = text.strip().rpartition(":")
    if not _is_index(port) or int(port) > 65535 or not re.fullmatch(r"[A-Za-z0-9._-]*|\[[\w:.%]+\]", host):
        raise NearfitError(f"{quote(text)} is not an address. Write one such as :9480 or 127.0.0.1:9480.")
    return Address(host.strip("[]"), int(port))


@dataclass(frozen=True, slots=True)
class Reserve:
    """The host memory that is reserved on each NUMA node."""

    default: int = 0
    by_node: Mapping[NumaId, int] = field(default_factory=dict)

    def on(self, node: NumaId) -> int:
        return self.by_node.get(node, self.default)


def reserve(text: str) -> Reserve:
    found: dict[NumaId | None, int] = {}
    for item in _items(text) or [""]:
        node, equals, size = map(str.strip, item.rpartition("="))
        if equals and not _is_index(node):
            raise NearfitError(f"{quote(item)} does not name a NUMA node. Write 2Gi, or 0=4Gi,1=2Gi.")
        key = NumaId(int(node)) if equals else None
        if key in found:
            raise NearfitError(f"{quote(item)} sets a reserve a second time. Give each node one size.")
        found[key] = parse_size(size)
    return Reserve(found.get(None, 0), {node: size for node, size in found.items() if node is not None})


@dataclass(frozen=True, slots=True)
class GpuSelection:
    everything: bool = False
    entries: frozenset[str] = frozenset()
    """Indexes, and UUIDs in lower case."""
    auto: bool = False

    def has(self, index: int, uuid: GpuUuid) -> bool:
        return self.everything or str(index) in self.entries or uuid.lower() in self.entries


def gpu_selection(text: str) -> GpuSelection:
    items = _items(text)
    words = [item.lower() for item in items]
    if words in ([], ["none"], ["all"], ["auto"]):
        return GpuSelection(everything=words == ["all"], auto=words == ["auto"])
    for item in items:
        if not _is_index(item) and not re.fullmatch("(?i)gpu-[0-9a-z-]+", item):
            raise NearfitError(
                f"{quote(item)} is not a GPU's index or UUID. Write auto, none, all, or a list such as 0,1."
            )
    return GpuSelection(entries=frozenset(str(int(word)) if _is_index(word) else word for word in words))
