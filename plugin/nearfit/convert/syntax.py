"""Parses YAML and JSON into nodes that know where they are in the text."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import yaml

from nearfit.convert.values import Path
from nearfit.model.errors import NearfitError, printable, quote

MOST_VALUES = 500_000
DEEPEST = 100
_NULLS = ("", "~", "null", "Null", "NULL")
_TOO_DEEP = f"values are nested more than {DEEPEST} deep. Is it a manifest?"
_FIX = "Indent with spaces, put --- between documents, and render any template first."
# JSON spells an emoji as two escapes that libyaml refuses. A stand-in of equal length keeps the positions.
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F][0-9a-fA-F]{2}")


class Unreadable(NearfitError):
    def __init__(self, offset: int, text: str) -> None:
        super().__init__(text)
        self.offset = offset


@dataclass(slots=True, eq=False)
class Node:
    start: int
    end: int
    size: int = 1
    """How many values it stands for once aliases are expanded."""
    height: int = 0


@dataclass(slots=True, eq=False)
class Scalar(Node):
    text: str | None = None
    style: str = ""


@dataclass(slots=True, eq=False)
class Sequence(Node):
    items: list[Node] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Entry:
    owner: "Map"
    """The map in whose text it stands. Other maps may merge it."""
    key: Scalar
    value: Node
    start: int
    key_end: int
    value_start: int
    end: int
    """These are the entry's own offsets, even if its key or its value is an alias."""


@dataclass(slots=True, eq=False)
class Map(Node):
    flow: bool = False
    written: list[Entry] = field(default_factory=list)
    entries: dict[str, Entry] = field(default_factory=dict)
    """With merge keys resolved."""
    opening: int = 0
    """Where its own key ends."""


@dataclass(frozen=True, slots=True)
class Document:
    root: Node
    start: int
    end: int

    def follow(self, at: Path) -> tuple[Node, Entry | None, Path]:
        """The last node of this path that exists, the last entry on the way, and the rest of the path."""
        node, entry = self.root, None
        for depth, step in enumerate(at):
            if isinstance(node, Map) and isinstance(step, str) and step in node.entries:
                entry = node.entries[step]
                node = entry.value
            elif isinstance(node, Sequence) and isinstance(step, int):
                node = node.items[step]
            else:
                return node, entry, at[depth:]
        return node, entry, ()

    def offset(self, at: Path) -> int:
        node, entry, _ = self.follow(at)
        return entry.start if entry else node.start


def as_data(node: Node) -> Any:
    """Dicts, lists, text and None. Each use of an alias gets a copy of its own."""
    if isinstance(node, Map):
        return {key: as_data(entry.value) for key, entry in node.entries.items()}
    if isinstance(node, Sequence):
        return [as_data(item) for item in node.items]
    assert isinstance(node, Scalar)
    return node.text


def parse(text: str) -> list[Document]:
    try:
        return list(_Parser(_SURROGATE.sub(r"\\ufffd", text)).documents())
    except yaml.MarkedYAMLError as error:
        offset = error.problem_mark.index if error.problem_mark else 0
        # libyaml reads ahead, so it can reach its own limit before we see ours.
        if "nesting depth" in str(error.problem):
            raise Unreadable(offset, _TOO_DEEP) from None
        # The character alone shows a tab, and cannot put a Secret's value in a log.
        found = f" at {text[offset]!a}" if offset < len(text) else ""
        cause = printable(str(error.problem))
        raise Unreadable(offset, f"this is not YAML{found} ({cause}). {_FIX}") from None
    except yaml.reader.ReaderError as error:
        character = chr(int(error.character))
        raise Unreadable(
            text.find(character), f"YAML does not allow the character {character!a}. Remove it."
        ) from None


def _end(event: Any) -> int:
    return int(event.end_mark.index)


class _Parser:
    """Reads the parser's events, so that it can stop before deep nesting or aliases use up memory."""

    def __init__(self, text: str) -> None:
        self._events: Iterator[Any] = yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
        self._anchors: dict[str, Node] = {}
        self._values = 0

    def documents(self) -> Iterator[Document]:
        start = 0
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                self._anchors.clear()
                root = self._node(next(self._events), 0)
                end = next(self._events).end_mark.index
                yield Document(root, start, end)
                start = end

    def _node(self, event: Any, depth: int) -> Node:
        start, end, before = event.start_mark.index, event.end_mark.index, self._values
        node: Node
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                name = quote(str(event.anchor))
                raise Unreadable(start, f"the alias {name} names no earlier value. Write the value out.")
            node = self._anchors[event.anchor]
            self._count(start, node.size, depth + node.height)
            return node
        self._count(start, 1, depth)
        if isinstance(event, yaml.ScalarEvent):
            text = None if not event.style and event.value in _NULLS else event.value
            node = Scalar(start, end, text=text, style=event.style or "")
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Sequence(start, end)
            while not isinstance(item := next(self._events), yaml.SequenceEndEvent):
                node.items.append(self._node(item, depth + 1))
            node.end = _end(item)
            node.height = 1 + max((child.height for child in node.items), default=0)
        else:
            node = self._map(Map(start, end, flow=bool(event.flow_style), opening=start), depth)
        node.size = self._values - before
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _map(self, node: Map, depth: int) -> Map:
        while not isinstance(first := next(self._events), yaml.MappingEndEvent):
            start, key_end = first.start_mark.index, first.end_mark.index
            if not isinstance(key := self._node(first, depth + 1), Scalar):
                raise Unreadable(start, f"a key is a map or a list. {_FIX}")
            value = self._node(second := next(self._events), depth + 1)
            is_alias = isinstance(second, yaml.AliasEvent)
            if isinstance(value, Map) and not is_alias:
                value.opening = key_end
            end = second.end_mark.index if is_alias else value.end
            entry = Entry(node, key, value, start, key_end, second.start_mark.index, end)
            node.written.append(entry)
            node.height = max(node.height, value.height + 1)
            if key.text == "<<" and not key.style:
                for merged in value.items if isinstance(value, Sequence) else [value]:
                    if not isinstance(merged, Map):
                        raise Unreadable(start, "<< merges something that is not a map. Name a map's anchor.")
                    for name, inherited in merged.entries.items():
                        node.entries.setdefault(name, inherited)
            else:
                node.entries[key.text or ""] = entry
        node.end = _end(first)
        return node

    def _count(self, offset: int, values: int, depth: int) -> None:
        self._values += values
        if depth > DEEPEST:
            raise Unreadable(offset, _TOO_DEEP)
        if self._values > MOST_VALUES:
            raise Unreadable(
                offset,
                f"the input has over {MOST_VALUES:,} values, counting each use of an alias. Split it up.",
            )
