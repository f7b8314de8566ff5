"""Parses the plugins that a pod asks for in an annotation: `Name[:weight],...`."""

import re
from collections.abc import Collection, Mapping

from nearfit.model.errors import closest, quote
from nearfit.model.request import InvalidRequest

LARGEST_WEIGHT = 1_000_000
_LONGEST = 1024


def parse_constraints(annotations: Mapping[str, str], key: str, known: Collection[str]) -> dict[str, int]:
    """A repeated name keeps its first place and takes its last weight."""
    text, found = annotations.get(key, ""), {}
    if len(text) > _LONGEST:
        raise InvalidRequest(f"annotation {key} is over {_LONGEST} characters. Shorten it.")
    by_word = {name.lower(): name for name in known}
    for item in filter(None, map(str.strip, text.split(","))):
        word, colon, weight = map(str.strip, item.partition(":"))
        if word.lower() not in by_word:
            meant = by_word.get(closest(word, by_word) or "")
            fix = f"Did you mean {meant}?" if meant else f"Write some of {', '.join(known)}."
            raise InvalidRequest(f"annotation {key} names the plugin {quote(word)}, which is unknown. {fix}")
        if colon and not (re.fullmatch("[0-9]{1,7}", weight) and 1 <= int(weight) <= LARGEST_WEIGHT):
            raise InvalidRequest(
                f"annotation {key} has {quote(item)}. Write a weight from 1 to {LARGEST_WEIGHT}."
            )
        found[by_word[word.lower()]] = int(weight or 1)
    return found
