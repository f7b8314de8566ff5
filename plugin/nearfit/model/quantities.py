"""Amounts as Kubernetes' own objects write them."""

import math
import re
from fractions import Fraction

_QUANTITY = re.compile(
    r"([+-]?(?:[0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30}))(?:[eE]([+-]?[0-9]{1,2})|([A-Za-z]{0,2}))"
)
_FACTORS = {"": Fraction(1), "m": Fraction(1, 1000)} | {
    suffix: Fraction(base**power)
    for power, letter in enumerate("kMGTPE", start=1)
    for suffix, base in ((letter, 1000), (letter.upper() + "i", 1024))
}


def parse_quantity(text: str, scale: int = 1) -> int | None:
    """Times the scale, and rounded up. None if it is not one."""
    match = _QUANTITY.fullmatch(text.strip())
    if not match or (match[3] or "") not in _FACTORS:
        return None
    return math.ceil(
        scale * Fraction(match[1]) * Fraction(10) ** int(match[2] or 0) * _FACTORS[match[3] or ""]
    )
