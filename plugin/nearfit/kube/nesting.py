"""Reading JSON that is nested too deeply for Python.

The API server stores whatever an object's author puts in `managedFields`, up to 10,000 levels deep. One such
pod would otherwise end the list or watch that it arrives in.
"""

import re
from collections.abc import Callable
from typing import TypeVar

_DEEPEST = 64
_UP_TO_A_BRACKET = re.compile(rb'(?:[^"{}\[\]]++|"(?:[^"\\]++|\\.)*+")*+(?:([{\[])|[}\]])')
_Value = TypeVar("_Value")


def read_any_depth(read: Callable[[bytes | bytearray], _Value], content: bytes | bytearray) -> _Value:
    try:
        return read(content)
    except RecursionError:
        return read(_without_deep_values(content))


def _without_deep_values(content: bytes | bytearray) -> bytes:
    """Values that are too deep become null. No field that we use is so deep."""
    kept, depth, start, end = bytearray(), 0, 0, 0
    while match := _UP_TO_A_BRACKET.match(content, end):
        end = match.end()
        depth += 1 if match[1] else -1
        if match[1] and depth == _DEEPEST + 1:
            kept += content[start : end - 1] + b"null"
        elif not match[1] and depth == _DEEPEST:
            start = end
    return bytes(kept + content[start:] if depth <= _DEEPEST else kept)
