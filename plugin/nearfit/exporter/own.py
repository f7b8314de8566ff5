"""The series that describe nearfit's own work."""

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from nearfit import __version__
from nearfit.exporter.families import HELP, OWN
from nearfit.runtime.exposition import family, labels
from nearfit.runtime.metrics import Key, Metrics, Timings


def render(meters: Metrics) -> list[str]:
    pieces = family("nearfit_build_info", HELP["build_info"], [(labels(version=__version__), 1)])
    for name, (field, keys, help) in OWN.items():
        meter: Counter[Key] | Timings = getattr(meters, field)
        if isinstance(meter, Timings):
            pieces += histogram(f"nearfit_{name}", help, keys, meter)
        else:
            pieces += family(f"nearfit_{name}", help, [(_labels(keys, k), n) for k, n in dict(meter).items()])
    return pieces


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
