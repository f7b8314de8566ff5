"""Compares the product's output with the files in tests/fixtures/golden. `make goldens` rewrites them."""

import difflib
import json
import os
import re
import time
from collections import defaultdict
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.waiting import eventually

GOLDENS = Path(__file__).parents[1] / "fixtures/golden"
# Longer than the slowest periodic work, which is the renewal of a Lease.
_SETTLED_SECONDS = 5


def assert_golden(name, observe, *, settles=True):
    """Waits until `observe()` returns the file's text. If the output cannot change, pass settles=False."""
    path = GOLDENS / name
    if os.environ.get("UPDATE_GOLDENS"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(_settled(observe) if settles else observe())
        return
    expected, seen = path.read_text(), []

    def matches():
        seen[:] = [observe()]
        return seen[0] == expected

    try:
        eventually(matches, 20 if settles else 0)
    except AssertionError:
        if not seen:
            raise
    if seen[0] != expected:
        lines = difflib.unified_diff(expected.splitlines(), seen[0].splitlines(), name, "actual", lineterm="")
        advice = "If this change is intended, run 'make goldens' and review the diff."
        pytest.fail("\n".join([*lines, advice]), pytrace=False)


def _settled(observe):
    since = {}

    def unchanged():
        text = observe()
        return time.monotonic() - since.setdefault(text, time.monotonic()) > _SETTLED_SECONDS and text

    return eventually(unchanged, 60)


def canonical_json(value, volatile=()):
    """Sorts the keys. Under a key in `volatile`, only a value's type is kept."""

    def masked(value):
        if isinstance(value, dict):
            return {k: f"<{type(v).__name__}>" if k in volatile else masked(v) for k, v in value.items()}
        return list(map(masked, value)) if isinstance(value, list) else value

    return json.dumps(masked(value), indent=1, sort_keys=True) + "\n"


def canonical_scrape(scrape, volatile=()):
    """Sorts the families, series and labels, and writes each number in one way.

    A series whose name and labels match a pattern in `volatile` shows only whether it is above 0. A
    histogram's buckets take one line for each label set, which lists their bounds.
    """
    comments, families, buckets = defaultdict(list), defaultdict(list), defaultdict(list)
    values = {}
    for line in filter(None, scrape.splitlines()):
        if line.startswith("#"):
            comments[line.split()[2]].append(line)
            continue
        # One line at a time, because the parser adds _total to a counter's name if it has seen the type.
        [[sample]] = (family.samples for family in text_string_to_metric_families(line))
        name, labels = sample.name, dict(sample.labels)
        family = name if name in comments else re.sub("_(bucket|count|sum)$", "", name)
        bound = labels.pop("le", None)
        pairs = ",".join(f"{key}={json.dumps(text)}" for key, text in sorted(labels.items()))
        series = f"{name}{{{pairs}}}" if pairs else name
        values[series] = sample.value
        if bound is not None:
            buckets[family, series].append((bound, sample.value))
        elif sample.value > 0 and any(re.search(pattern, series) for pattern in volatile):
            families[family].append(f"{series} >0")
        else:
            families[family].append(f"{series} {sample.value:.15g}")
    for (family, series), pairs in buckets.items():
        bounds, counts = zip(*pairs, strict=True)
        assert list(counts) == sorted(counts) and counts[-1] == values[series.replace("_bucket", "_count", 1)]
        families[family].append(f"{series} le={','.join(bounds)}")
    return "".join(
        f"{line}\n"
        for name in sorted(families)
        for line in (*sorted(comments[name]), *sorted(families[name]))
    )
