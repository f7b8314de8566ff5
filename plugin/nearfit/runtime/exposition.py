"""Prometheus's text format.

prometheus-client sorts and escapes the labels of every line. A container has a dozen lines with the same
labels, so writing them once is several times faster. The tests parse the result with that library.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Sample = tuple[str, float | None]
"""The labels as `labels` gives them, and a value or None for no series."""


def labels(**pairs: object) -> str:
    return ",".join([f'{name}="{escape(str(value))}"' for name, value in pairs.items()])


def escape(text: str) -> str:
    if not text.isascii():
        text = text.encode(errors="replace").decode()
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")


def family(name: str, help: str, samples: Iterable[Sample], *, counter: bool = False) -> list[str]:
    pairs = list(samples)
    return column(name, help, [key for key, _ in pairs], [value for _, value in pairs], counter=counter)


def column(
    name: str, help: str, keys: Sequence[str], values: Sequence[float | None], *, counter: bool = False
) -> list[str]:
    """Pieces to be joined once. No line is made on its own, which would copy its labels one more time."""
    distinct = set(values)
    if None in distinct:
        keys = [key for key, value in zip(keys, values, strict=True) if value is not None]
    opening, closing = ("{", "}") if any(keys) else ("", "")
    # Writing a float is the slowest step, and most columns repeat a few. Adding 0 makes a bool a number.
    texts: dict[float | None, str] = {v: f"{closing} {v + 0}\n" for v in distinct if v is not None}
    numbers = list(filter(None, map(texts.get, values)))
    if not numbers:
        return []
    pieces = [name + opening] * (3 * len(numbers) + 1)
    kind = "counter" if counter or name.endswith("_total") else "gauge"
    pieces[0] = f"# HELP {name} {help}\n# TYPE {name} {kind}\n"
    pieces[2::3], pieces[3::3] = keys, numbers
    return pieces


Key = tuple[str, ...]

BOUNDS = (0.0001, 0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 30)


class Timings:
    def __init__(self, bounds: tuple[float, ...] = BOUNDS) -> None:
        self.bounds = bounds
        self.rows: dict[Key, list[float]] = {}
        """How many fell under each bound and over the last, and then their sum."""

    def add(self, key: Key, seconds: float) -> None:
        row = self.rows.get(key) or self.rows.setdefault(key, [0] * (len(self.bounds) + 2))
        row[bisect_left(self.bounds, seconds)] += 1
        row[-1] += seconds


def _labels(names: Key, values: Key) -> str:
    return labels(**dict(zip(names, values, strict=True)))


def histogram(name: str, help: str, keys: Key, timings: Timings) -> Iterator[str]:
    rows = dict(timings.rows)
    if rows:
        yield f"# HELP {name} {help}\n# TYPE {name} histogram\n"
    for key, (*counts, total) in rows.items():
        for bound, count in zip((*timings.bounds, "+Inf"), accumulate(counts), strict=True):
            yield f"{name}_bucket{{{_labels((*keys, 'le'), (*key, str(bound)))}}} {count}\n"
        own = f"{{{_labels(keys, key)}}}" if keys else ""
        yield f"{name}_sum{own} {total}\n{name}_count{own} {sum(counts)}\n"
