"""Prometheus's text format.

prometheus-client sorts and escapes the labels of every line. A container has a dozen lines with the same
labels, so writing them once is several times faster. The tests parse the result with that library.
"""

from collections.abc import Iterable

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Sample = tuple[str, float | None]
"""The labels as `labels` gives them, and a value or None for no series."""


def labels(**pairs: object) -> str:
    return ",".join([f'{name}="{escape(str(value))}"' for name, value in pairs.items()])


def escape(text: str) -> str:
    if text.isascii() and text.isprintable() and '"' not in text and "\\" not in text:
        return text
    text = text.encode(errors="replace").decode()
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")


def family(name: str, help: str, samples: Iterable[Sample], *, counter: bool = False) -> str:
    # Adding 0 turns a bool into a number.
    lines = [
        f"{name}{{{pairs}}} {value + 0}\n" if pairs else f"{name} {value + 0}\n"
        for pairs, value in samples
        if value is not None
    ]
    kind = "counter" if counter or name.endswith("_total") else "gauge"
    return "".join([f"# HELP {name} {help}\n# TYPE {name} {kind}\n", *lines]) if lines else ""
