"""Parses quantities such as `2Gi`, in Kubernetes objects and in nearfit's settings."""

import math
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

from nearfit.model.errors import NearfitError, quote
from nearfit.model.units import LARGEST_QUANTITY, MIB


class _Quantity(NamedTuple):
    number: str
    suffix: str
    value: Fraction


class _Grammar(NamedTuple):
    pattern: re.Pattern[str]
    """Its groups are the number, the exponent and the suffix."""
    factors: Mapping[str, int | Fraction]

    def parse(self, text: str) -> _Quantity | None:
        if not (match := self.pattern.fullmatch(text.strip())):
            return None
        number, exponent, suffix = match.groups("")
        if suffix not in self.factors:
            return None
        value = Fraction(number) * Fraction(10) ** int(exponent or 0) * self.factors[suffix]
        return _Quantity(number, suffix, value)


def _factors(letters: str) -> dict[str, int]:
    return {"": 1} | {
        suffix: base**power
        for power, letter in enumerate(letters, start=1)
        for suffix, base in ((letter, 1000), (letter.upper() + "i", 1024))
    }


_KUBERNETES = _Grammar(
    re.compile(
        r"([+-]?(?:[0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30}))(?:[eE]([+-]?[0-9]{1,2})|([A-Za-z]{0,2}))"
    ),
    {**_factors("kMGTPE"), "m": Fraction(1, 1000)},
)
# People type settings, so `2K` and `2 Gi` are accepted. A sign, `m` or `Ei` is a mistake in a memory size.
_SETTING = _Grammar(
    re.compile(r"([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})(?:[eE]\+?([0-9]{1,2}))? ?([A-Za-z]*)"),
    {**_factors("kMGTP"), "K": 1000},
)


def parse_quantity(text: str, scale: int = 1) -> int | None:
    """Returns a Kubernetes quantity times `scale`, rounded up, or None if the text is not a quantity."""
    quantity = _KUBERNETES.parse(text)
    return math.ceil(scale * quantity.value) if quantity else None


def parse_size(text: str) -> int:
    """Returns a setting's size in bytes, rounded down."""
    if not (quantity := _SETTING.parse(text)):
        raise NearfitError(f"{quote(text)} is not a size. Write one such as 2Gi or 512Mi.")
    size = int(quantity.value)
    if size > LARGEST_QUANTITY:
        raise NearfitError(f"{quote(text)} is over the limit of 1024Pi. Write a size such as 2Gi.")
    if not quantity.suffix and quantity.value and size < MIB:
        raise NearfitError(
            f"{quote(text)} would be a number of bytes. Add a unit, as in {quantity.number}Gi."
        )
    return size
