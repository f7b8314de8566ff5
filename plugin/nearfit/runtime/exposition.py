"""Prometheus's text format.

prometheus-client sorts and escapes the labels of every line. A container has a dozen lines with the same
labels, so writing them once is several times faster. The tests parse the result with that library.
"""

from collections.abc import Iterable, Sequence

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
