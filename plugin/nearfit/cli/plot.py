"""Plots a few rising curves as text."""

import bisect
from collections.abc import Mapping

from rich.text import Text

_MARKS = (("*", "green"), ("o", "cyan"), ("+", "magenta"), ("x", "yellow"))
_ROWS, _MARGIN, _WIDEST = 15, 7, 70
# The curves agree until the cluster is nearly full, so the start is left out.
_SHOWN_FROM = 0.85


def plot(curves: Mapping[str, Mapping[int, float]], across: str, up: str, width: int) -> Text:
    """Each curve's keys are in order. Where curves meet, the first is shown."""
    points = [point for curve in curves.values() for point in curve.items()]
    if not points:
        return Text()
    floor = _SHOWN_FROM * min(max(curve.values(), default=0) for curve in curves.values())
    left, right = min(x for x, y in points if y >= floor), max(x for x, _ in points)
    bottom, top = min(y for x, y in points if x >= left), max(y for _, y in points)
    columns, step = max(10, min(_WIDEST, width - _MARGIN)), (top - bottom) / (_ROWS - 1)
    grid = [[(" ", "")] * columns for _ in range(_ROWS if step else 1)]
    marked = list(zip(curves.items(), _MARKS, strict=False))
    for (_, curve), mark in reversed(marked):
        xs = list(curve)
        for column in range(columns):
            x = left + (right - left) * column / (columns - 1)
            y = curve[xs[max(0, bisect.bisect_right(xs, round(x)) - 1)]]
            grid[min(len(grid) - 1, round((top - y) / (step or 1)))][column] = mark
    text = Text(f"{up}\n")
    for row, cells in enumerate(grid):
        text.append(f"{top - row * step:5.1f} |").append_tokens(cells).append("\n")
    text.append(
        f"{'+':>{_MARGIN}}{'-' * columns}\n{'':{_MARGIN}}{left:<4}{across:^{max(0, columns - 8)}}{right:>4}\n"
    )
    for (name, _), (sign, colour) in marked:
        text.append(f"{sign} {name}   ", colour)
    return text
