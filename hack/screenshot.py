"""Draws `nearfit top` on the demo's node as an SVG file: screenshot.py FILE."""

import os
import subprocess
import sys
from html import escape
from itertools import groupby
from pathlib import Path

from rich.console import Console
from rich.text import Text

CELL, LINE, MARGIN = 9, 19, 14
INK, PAPER = "#d8dee9", "#1c2128"
COLOURS = {1: "#ff7b72", 2: "#56d364", 3: "#e3b341", 6: "#56b6e2"}


def capture():
    nearfit = [sys.executable, "-m", "nearfit"]
    with subprocess.Popen([*nearfit, "demo"], stdout=subprocess.PIPE, text=True) as demo:
        try:
            state = next(line.split()[-1] for line in demo.stdout if "--state-dir" in line)
            env = os.environ | {"FORCE_COLOR": "1", "COLUMNS": "80", "TERM": "xterm", "NO_COLOR": ""}
            return subprocess.check_output(
                [*nearfit, "top", "--once", "--state-dir", state], env=env, text=True
            )
        finally:
            demo.terminate()


def shapes(line, row):
    """Each character has its own position, so that columns line up in any font."""
    console, top = Console(), MARGIN + row * LINE
    cells = [(at, char, line.get_style_at_offset(console, at)) for at, char in enumerate(line.plain)]
    for (style, is_bar), found in groupby(cells, key=lambda cell: (cell[2], cell[1] in "█░")):
        run = list(found)
        colour = COLOURS.get(style.color.number, INK) if style.color else INK
        box = f'x="{MARGIN + run[0][0] * CELL}" y="{top + 2}" width="{len(run) * CELL}" height="{LINE - 4}"'
        if is_bar or style.reverse:
            yield f'<rect {box} fill="{colour}" opacity="{0.15 if style.dim else 1}"/>'
        if not is_bar and (marks := [(at, char) for at, char, _ in run if char != " "]):
            look = f'fill="{PAPER if style.reverse else colour}"'
            look += ' font-weight="bold"' * bool(style.bold) + ' opacity="0.6"' * bool(style.dim)
            spans = "".join(f'<tspan x="{MARGIN + at * CELL}">{escape(char)}</tspan>' for at, char in marks)
            yield f'<text y="{top + 14}" {look}>{spans}</text>'


lines = Text.from_ansi(capture().rstrip()).split()
width, height = 80 * CELL + 2 * MARGIN, len(lines) * LINE + 2 * MARGIN
Path(sys.argv[1]).write_text(
    f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
    f'font-family="monospace" font-size="15">\n<rect width="100%" height="100%" rx="6" fill="{PAPER}"/>\n'
    + "".join(f"{shape}\n" for row, line in enumerate(lines) for shape in shapes(line, row))
    + "</svg>\n"
)
