"""Converts the text of one file, and says where each remark belongs."""

import re
from array import array
from bisect import bisect_right
from dataclasses import dataclass

from nearfit.convert import rule
from nearfit.convert.editing import edit
from nearfit.convert.syntax import Unreadable, as_data, parse
from nearfit.convert.values import Unconvertible
from nearfit.model.errors import NearfitError

BOM = "\ufeff"


@dataclass(frozen=True, slots=True)
class Converted:
    text: str
    messages: list[str]
    """Each begins with file:line:column. They are in the order of the file."""
    refusals: int


def convert_text(source: str, file_name: str, scheduler_name: str) -> Converted:
    text = source.removeprefix(BOM)
    line_starts = array("L", [0])
    line_starts.extend(match.end() for match in re.finditer(r"\r\n?|\n", text))

    def position(offset: int) -> str:
        line = bisect_right(line_starts, offset)
        return f"{file_name}:{line}:{offset - line_starts[line - 1] + 1}"

    try:
        documents = parse(text)
    except Unreadable as error:
        raise NearfitError(f"{position(error.offset)}: {error}") from None

    pieces, done = [BOM if source.startswith(BOM) else ""], 0
    notes: set[tuple[int, str]] = set()
    refusals: set[tuple[int, str]] = set()
    for document in documents:
        conversion = rule.convert(as_data(document.root), scheduler_name)
        try:
            if conversion.changes:
                pieces += [text[done : document.start], edit(text, document, conversion.changes)]
                done = document.end
            notes |= {(document.offset(note.at), f"note: {note.text}") for note in conversion.notes}
        except Unconvertible as refusal:
            conversion.refusals.append(refusal)
        refusals |= {(document.offset(r.at), f"not converted: {r}") for r in conversion.refusals}
    messages = [f"{position(offset)}: {message}" for offset, message in sorted(notes | refusals)]
    return Converted("".join(pieces) + text[done:], messages, len(refusals))
