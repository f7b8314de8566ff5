"""The table of results. Each row is printed as soon as it is known."""

import statistics
from collections import Counter
from collections.abc import Iterable
from typing import TextIO


def median(values: Iterable[float | None]) -> float | None:
    """Returns None unless most of the values are known."""
    values = list(values)
    known = [value for value in values if value is not None]
    return statistics.median(known) if 2 * len(known) > len(values) else None


class Report:
    def __init__(self, file: TextIO) -> None:
        self._file = file
        self.verdicts: Counter[str] = Counter()

    def say(self, line: str) -> None:
        print(line, flush=True)
        print(line, file=self._file, flush=True)

    def heading(self, title: str) -> None:
        self.say(f"\n{title:50}{'expected':>10}{'nearfit':>10}")

    def compare(self, what: str, expected: float | None, ours: float | None, allowed: float = 0) -> None:
        if expected is None:
            self.skip(what, "nvidia-smi has no figure")
            return
        verdict = "ok" if ours is not None and abs(expected - ours) <= allowed else "DIFFERS"
        self.verdicts[verdict] += 1
        self.say(f"  {what:48}{expected:10.1f}{'-' if ours is None else f'{ours:.1f}':>10}  {verdict}")

    def skip(self, what: str, why: str) -> None:
        self.verdicts["skipped"] += 1
        self.say(f"  {what:68}  skipped: {why}")
