"""Errors that a user can fix, and how the user's own text appears in a message."""

from collections.abc import Iterable

_LONGEST_QUOTE = 80


class NearfitError(Exception):
    """Its message gives the cause and the fix, and is shown without a traceback."""


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def quote(text: str) -> str:
    """Someone else's text, short and with control characters escaped."""
    return repr(text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "...")


def closest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The known word of which `word` is probably a misspelling."""
    import difflib

    matches = difflib.get_close_matches(word[:_LONGEST_QUOTE].lower(), list(known), 1, cutoff)
    return matches[0] if matches else None
