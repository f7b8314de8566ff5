"""Reads the YAML config file, and turns each value into the text that its flag would take."""

from collections.abc import Iterator
from pathlib import Path

import yaml

from nearfit.config.reading import LARGEST_FILE, read_small
from nearfit.model.errors import NearfitError, quote

_MOST_EVENTS = 10_000
_NULLS = ("", "~", "null", "Null", "NULL")
_SHAPE = "Write one 'key: value' on each line; a value may be a flat list or map."


def read_config(path: Path) -> dict[str, str]:
    """Lists become `a,b` and maps `k=v,k=v`. A key with no value is left out."""
    content = read_small(path, "--config")
    try:
        return _Reader(content).settings()
    except yaml.YAMLError as error:
        cause = getattr(error, "problem", None) or getattr(error, "reason", "unreadable")
        mark = getattr(error, "problem_mark", None)
        where = f"line {mark.line + 1}" if mark else "it"
        raise NearfitError(f"{path}: {where} is not YAML in UTF-8 ({cause}). {_SHAPE}") from None
    except NearfitError as error:
        raise NearfitError(f"{path}: {error}") from None


class _Reader:
    """Reads the parser's events, so that it can stop before deep nesting or aliases use up memory."""

    def __init__(self, content: bytes) -> None:
        self._events: Iterator[yaml.Event] = yaml.parse(
            content, getattr(yaml, "CBaseLoader", yaml.BaseLoader)
        )
        self._anchors: dict[str, str] = {}
        self._count = self._size = self._line = 0

    def settings(self) -> dict[str, str]:
        found: dict[str, str] = {}
        while not isinstance(event := self._next(), yaml.StreamEndEvent):
            if isinstance(event, yaml.MappingStartEvent):
                while not isinstance(event := self._next(), yaml.MappingEndEvent):
                    key = self._scalar(event).replace("_", "-")
                    if key in found:
                        raise self._error(f"{quote(key)} is set twice. Keep one.")
                    found[key] = self._value(self._next())
            elif isinstance(event, yaml.NodeEvent) and (
                not isinstance(event, yaml.ScalarEvent) or self._scalar(event)
            ):
                raise self._error(f"this is not a map of settings. {_SHAPE}")
        return {key: value for key, value in found.items() if value}

    def _next(self) -> yaml.Event:
        event = next(self._events)
        self._line = event.start_mark.line + 1 if event.start_mark else self._line
        self._count += 1
        if self._count > _MOST_EVENTS:
            raise self._error(f"the file has over {_MOST_EVENTS} items. Is it the right file?")
        return event

    def _error(self, message: str) -> NearfitError:
        return NearfitError(f"line {self._line}: {message}")

    def _value(self, start: yaml.Event) -> str:
        if not isinstance(start, yaml.CollectionStartEvent):
            return self._scalar(start)
        items = []
        while not isinstance(event := self._next(), yaml.CollectionEndEvent):
            item = self._scalar(event)
            is_map = isinstance(start, yaml.MappingStartEvent)
            items.append(f"{item}={self._scalar(self._next())}" if is_map else item)
        return self._remember(start, ",".join(items))

    def _scalar(self, event: yaml.Event) -> str:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(
                    f"the alias {quote(str(event.anchor))} names no earlier value. Write it out."
                )
            text = self._anchors[event.anchor]
        elif isinstance(event, yaml.ScalarEvent):
            text = self._remember(event, "" if not event.style and event.value in _NULLS else event.value)
        else:
            raise self._error(f"a value is nested too deeply. {_SHAPE}")
        self._size += len(text)
        if self._size > LARGEST_FILE:
            raise self._error("aliases expand the file past the limit of 1 MiB. Write the values out.")
        return text

    def _remember(self, event: yaml.NodeEvent, text: str) -> str:
        if event.anchor:
            self._anchors[event.anchor] = text
        return text
