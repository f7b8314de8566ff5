"""Reads a CSV file in the forms that spreadsheets and scripts save."""

import codecs
import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from nearfit.config.reading import read_up_to
from nearfit.model.errors import NearfitError, quote
from nearfit.model.units import MIB

LARGEST_FILE = 64 * MIB
_DELIMITERS = ",;\t"
_WHOLE_NUMBER = re.compile(r"\+?[0-9]{1,18}(\.0{0,2}|(\.[0-9]{1,18})?[eE]\+?[0-9]{1,2})?")


class Row(NamedTuple):
    file: str
    line: int
    cells: Mapping[str, str]

    def error(self, text: str) -> NearfitError:
        return NearfitError(f"{self.file}, line {self.line}: {text}")

    def number(self, column: str, most: int, default: int | None = None) -> int:
        text = self.cells.get(column, "")
        if not text and default is not None:
            return default
        if not _WHOLE_NUMBER.fullmatch(text) or (found := Decimal(text)) > most or found != int(found):
            raise self.error(f"{column} is {quote(text)}. Write a whole number from 0 to {most}.")
        return int(found)


def read_rows(path: Path, required: Sequence[str], optional: Sequence[str]) -> Iterator[Row]:
    """Cells are stripped, and keyed by their column's name in lower case."""
    file, header = quote(str(path)), list[str]()
    text = _text(path)
    # Some programs leave out empty cells at the end of a row, but so does a truncated file. A final line
    # break tells them apart.
    needed = required if text.endswith(("\n", "\r")) else (*required, *optional)
    for line, cells in _records(file, text, required[0]):
        row = Row(file, line, dict(zip(header, cells, strict=False)))
        if not header:
            header = [cell.lower() for cell in cells]
            _check_header(row, header, required, optional)
        elif any(cells[len(header) :]):
            raise row.error(
                f"it has {len(cells)} cells, and the header has {len(header)}. Quote or remove the rest."
            )
        elif lacking := [name for name in header[len(cells) :] if name in needed]:
            raise row.error(f"it ends before {lacking[0]}. Is the file cut short?")
        else:
            yield row
    if not header:
        raise NearfitError(f"{file} is empty. It needs the columns {', '.join(required)}.")


def _check_header(row: Row, header: list[str], required: Sequence[str], optional: Sequence[str]) -> None:
    if missing := [name for name in required if name not in header]:
        raise row.error(f"the header lacks {', '.join(missing)}. It needs {', '.join(required)}.")
    if repeated := [name for name in (*required, *optional) if header.count(name) > 1]:
        raise row.error(f"the header has {repeated[0]} twice. Remove one.")


def _text(path: Path) -> str:
    file = quote(str(path))
    content = read_up_to(path, LARGEST_FILE + 1, "the path")
    if len(content) > LARGEST_FILE:
        raise NearfitError(f"{file} is over the limit of 64 MiB. Give a part of it.")
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise NearfitError(f"{file}, line {line}: it is not UTF-8. Save the file as that.") from None


def _records(file: str, text: str, known_column: str) -> Iterator[tuple[int, list[str]]]:
    """Yields the records that are not empty, each with the line on which it starts."""
    header = next((line for line in io.StringIO(text, newline="") if known_column in line.lower()), "")
    delimiter = max(_DELIMITERS, key=header.count)
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    line = 1
    try:
        for record in reader:
            cells = [cell.strip() for cell in record]
            # Excel names its delimiter in a first line.
            if any(cells) and not (line == 1 and cells[0].lower() == "sep="):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise NearfitError(f"{file}, line {line}: {error}. Check its quotes.") from None
