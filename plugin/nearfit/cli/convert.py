"""`nearfit convert`: reads manifests, and writes them with HAMi's and KAI's requests as ours."""

import gc
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from nearfit.config.reading import read_up_to
from nearfit.convert.manifests import BOM, convert_text
from nearfit.model.errors import NearfitError, printable, quote
from nearfit.model.units import MIB

LARGEST_INPUT = 4 * MIB
_STDIN = "-"


def run_convert(files: Sequence[str], scheduler_name: str) -> None:
    if not re.fullmatch("[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", scheduler_name):
        raise NearfitError(f"--scheduler-name is {quote(scheduler_name)}. Write a name such as nearfit.")
    # Nearly every object lives until the command ends, and looking for garbage would double its time.
    gc.disable()
    # Every file is read first, so that one that is unreadable leaves no partial output for kubectl to apply.
    results = []
    for file in files or [_STDIN]:
        name = "<stdin>" if file == _STDIN else printable(file)
        results.append(convert_text(_read(file, name), name, scheduler_name))

    texts = [result.text for result in results]
    sys.stdout.buffer.write((texts[0] if len(texts) == 1 else "".join(map(_as_documents, texts))).encode())
    sys.stdout.buffer.flush()
    for result in results:
        for message in result.messages:
            click.echo(message, err=True)
    if refusals := sum(result.refusals for result in results):
        left = (
            "1 request was left as it was" if refusals == 1 else f"{refusals} requests were left as they were"
        )
        raise NearfitError(f"{left}. Do not apply the output; make the changes above and convert again.")


def _read(file: str, name: str) -> str:
    if file == _STDIN:
        content = sys.stdin.buffer.read(LARGEST_INPUT + 1)
    else:
        content = read_up_to(Path(file), LARGEST_INPUT + 1, "the file's name")
    if len(content) > LARGEST_INPUT:
        raise NearfitError(f"{name}: it is over the limit of {LARGEST_INPUT // MIB} MiB. Split it up.")
    try:
        return content.decode()
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise NearfitError(f"{name}:{line}: this is not UTF-8. Save the file as UTF-8.") from None


def _as_documents(text: str) -> str:
    """A file's text, in a form that can follow another file's."""
    text = text.removeprefix(BOM)
    return ("" if text.startswith("---") else "---\n") + text + ("" if text.endswith("\n") else "\n")
