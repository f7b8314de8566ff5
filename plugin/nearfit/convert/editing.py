"""Makes changes in a document's text, and leaves every other character as it is."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from nearfit.convert.syntax import Document, Entry, Map, Node, Scalar, Unreadable, as_data, parse
from nearfit.convert.values import Change, Path, Unconvertible

_LINE_END = re.compile(r"\r\n?|\n")
_REST_OF_LINE = re.compile(r"[^\r\n]*")
_COMMENT = re.compile(r"#[^\r\n]*")
_COMMA = re.compile(r"(?:\s|#[^\r\n]*+)*+,")
_COLON = re.compile(r"\s*:(?:\s+[&!]\S+)*")
_PLAIN_WORD = re.compile(r"(?!(?:y|n|yes|no|on|off|true|false|null)$)[a-z][a-z0-9.-]*")
_LEFT = "so its whole document is left as it was"


class _Splice(NamedTuple):
    start: int
    end: int
    text: str


def edit(text: str, document: Document, changes: list[Change]) -> str:
    """Returns the document's new text, once parsing it has shown these changes and no others."""
    editor = _Editor(text, document)
    for change in changes:
        editor.plan(change)
    pieces, done = [], document.start
    for splice in sorted(set(editor.splices())):
        pieces += [text[done : splice.start], splice.text]
        done = max(done, splice.end)
    edited = "".join(pieces) + text[done : document.end]

    wanted = as_data(document.root)
    for change in changes:
        _apply(change, wanted)
    try:
        found = [as_data(again.root) for again in parse(edited)]
    except Unreadable:
        found = []
    if found != [wanted]:
        raise Unconvertible(
            _difference(wanted, found[0]) if len(found) == 1 else changes[0].at,
            f"this cannot be edited without changing something else, {_LEFT}. "
            "Write out the anchors, aliases and merge keys that it uses, and give each key once.",
        )
    return edited


def _apply(change: Change, data: Any) -> None:
    for step in change.at:
        if isinstance(data, dict) and data.get(step) is None:
            data[step] = {}
        data = data[step]
    for key in change.remove:
        del data[key]
    data.update({key: str(value) for key, value in change.put.items()})


def _difference(wanted: Any, found: Any) -> Path:
    if isinstance(wanted, list) and isinstance(found, list):
        wanted, found = dict(enumerate(wanted)), dict(enumerate(found))
    if isinstance(wanted, dict) and isinstance(found, dict):
        for step, value in wanted.items():
            if found.get(step) != value:
                return (step, *_difference(value, found.get(step)))
    return ()


class _Editor:
    def __init__(self, text: str, document: Document) -> None:
        self._text, self._document = text, document
        line_end = _LINE_END.search(text, document.start, document.end)
        self._newline = line_end[0] if line_end else "\n"
        self._splices: list[_Splice] = []
        self._removed: defaultdict[Map, set[Entry]] = defaultdict(set)

    def plan(self, change: Change) -> None:
        node, entry, missing = self._document.follow(change.at)
        put: dict[str, Any] = dict(change.put)
        for step in reversed(missing):
            put = {str(step): put}
        if isinstance(node, Map):
            self._plan_entries(node, entry, change, put)
        elif entry and isinstance(node, Scalar) and node.text is None:
            self._fill(entry, put)
        else:
            at = change.at[: len(change.at) - len(missing)]
            raise Unconvertible(at, f"this is not a map, {_LEFT}. Write it as Kubernetes expects it.")

    def splices(self) -> Iterator[_Splice]:
        yield from self._splices
        for node, removed in self._removed.items():
            yield from self._remove_flow(node, removed) if node.flow else self._remove_block(node, removed)

    def _plan_entries(self, node: Map, parent: Entry | None, change: Change, put: dict[str, Any]) -> None:
        for key in put.keys() & node.entries.keys():
            self._replace(node.entries[key], key, put.pop(key))
        vacant = []
        for key in change.remove:
            if (successor := change.successors.get(key, "")) in put:
                self._replace(node.entries[key], successor, put.pop(successor))
            else:
                vacant.append(node.entries[key])
        for entry in vacant:
            if put:
                self._replace(entry, key := next(iter(put)), put.pop(key))
            else:
                self._removed[entry.owner].add(entry)
        if put:
            self._insert(node, parent, put)

    def _replace(self, entry: Entry, key: str, value: int | str) -> None:
        if key != entry.key.text:
            self._splices.append(_Splice(entry.start, entry.key_end, _quoted(key, entry.key.style)))
        text = " ".join([_scalar(value, _style(entry.value)), *self._header_comment(entry)])
        self._splices.append(_Splice(entry.value_start, self._end(entry), text))

    def _fill(self, entry: Entry, put: Mapping[str, Any]) -> None:
        """Puts a map where there is an empty value or `null`."""
        if entry.owner.flow or entry.value_start < entry.end:
            space = "" if self._text[entry.value_start - 1].isspace() else " "
            self._splices.append(_Splice(entry.value_start, entry.end, f"{space}{{{_flow(put, entry)}}}"))
        else:
            self._add_lines(entry.end, _block(put, self._column(entry.start) + 2))

    def _insert(self, node: Map, parent: Entry | None, put: Mapping[str, Any]) -> None:
        if not node.written:
            self._splices.append(_Splice(node.end - 1, node.end - 1, _flow(put, parent)))
        elif node.flow:
            last = node.written[-1]
            before = self._text[node.written[-2].end if node.written[1:] else node.start : last.start]
            _, line_end, indentation = before.rpartition(self._newline)
            gap = line_end + indentation if line_end and not indentation.strip() else " "
            self._splices.append(_Splice(last.end, last.end, f",{gap}{_flow(put, last)}"))
        else:
            first = node.written[0]
            indent = self._column(first.start)
            # Where a nested value or a block of text ends is not plain, so add after a one-line entry.
            if short := [e for e in node.written if not _LINE_END.search(self._text, e.start, e.end)]:
                self._add_lines(short[-1].end, _block(put, indent))
            else:
                lines = self._newline.join([*_block(put, indent), " " * indent])
                self._splices.append(_Splice(first.start, first.start, lines[indent:]))

    def _add_lines(self, after: int, lines: Iterable[str]) -> None:
        end = self._end_of_line(after)
        self._splices.append(_Splice(end, end, "".join(self._newline + line for line in lines)))

    def _remove_block(self, node: Map, removed: set[Entry]) -> Iterator[_Splice]:
        if len(removed) == len(node.written) and (colon := _COLON.match(self._text, node.opening)):
            yield _Splice(colon.end(), colon.end(), " {}")
        for entry in removed:
            end = self._end(entry)
            line_start, line_end = entry.start - self._column(entry.start), self._end_of_line(end)
            comments = [*self._inner_comments(entry), *_COMMENT.findall(self._text, end, line_end)]
            if comments or self._text[line_start : entry.start].strip():
                yield _Splice(entry.start, line_end, self._next_line(entry).join(comments))
            else:
                yield _Splice(
                    line_start - (2 if self._text.endswith("\r\n", 0, line_start) else 1), line_end, ""
                )

    def _remove_flow(self, node: Map, removed: set[Entry]) -> Iterator[_Splice]:
        entries = node.written
        last_kept = max((i for i, entry in enumerate(entries) if entry not in removed), default=len(entries))
        if len(removed) == len(entries) and "#" not in self._text[node.start : node.end]:
            yield _Splice(self._text.index("{", node.start) + 1, node.end - 1, "")
            return
        for index, entry in enumerate(entries):
            if entry not in removed:
                continue
            # An entry takes one comma with it: the one after it, or at the map's end the one before it.
            left = index - 1 if index > last_kept else index
            gap_start = entries[left].end
            gap_end = entries[left + 1].start if left + 1 < len(entries) else node.end - 1
            comments = self._inner_comments(entry)
            yield _Splice(entry.start, entry.end, "".join(text + self._next_line(entry) for text in comments))
            if "#" not in self._text[gap_start:gap_end]:
                yield _Splice(gap_start, gap_end, "")
            elif comma := _COMMA.match(self._text, gap_start):
                yield _Splice(comma.end() - 1, comma.end(), "")

    def _inner_comments(self, entry: Entry) -> list[str]:
        return [*_COMMENT.findall(self._text, entry.key_end, entry.value_start), *self._header_comment(entry)]

    def _header_comment(self, entry: Entry) -> list[str]:
        """The first line of a block of text may end in a comment."""
        if _style(entry.value) not in ("|", ">"):
            return []
        return _COMMENT.findall(self._text, entry.value_start, self._end_of_line(entry.value_start))

    def _next_line(self, entry: Entry) -> str:
        return self._newline + " " * self._column(entry.start)

    def _end(self, entry: Entry) -> int:
        """Leaves out the line ends that belong to a block of text."""
        return entry.start + len(self._text[entry.start : entry.end].rstrip())

    def _end_of_line(self, offset: int) -> int:
        rest = _REST_OF_LINE.match(self._text, offset)
        return rest.end() if rest else offset

    def _column(self, offset: int) -> int:
        return offset - 1 - self._text.rfind(self._newline[-1], 0, offset)


def _style(node: Node) -> str:
    return node.style if isinstance(node, Scalar) else ""


def _quoted(text: str, style: str) -> str:
    return f"{style}{text}{style}" if style in ("'", '"') else text


def _scalar(value: int | str, style: str) -> str:
    if isinstance(value, int) or _PLAIN_WORD.fullmatch(value):
        return _quoted(str(value), style)
    return _quoted(value, style) if style == "'" and "'" not in value else json.dumps(value)


def _flow(put: Mapping[str, Any], neighbour: Entry | None) -> str:
    """Keys are quoted as their neighbour's is, so JSON stays JSON."""
    style = neighbour.key.style if neighbour else '"'

    def written(value: Any) -> str:
        if isinstance(value, dict):
            return f"{{{_flow(value, neighbour)}}}"
        return str(value) if isinstance(value, int) else _scalar(value, style)

    return ", ".join(f"{_quoted(key, style)}: {written(value)}" for key, value in put.items())


def _block(put: Mapping[str, Any], indent: int) -> Iterator[str]:
    for key, value in put.items():
        if isinstance(value, dict):
            yield f"{' ' * indent}{key}:"
            yield from _block(value, indent + 2)
        else:
            yield f"{' ' * indent}{key}: {_scalar(value, '')}"
