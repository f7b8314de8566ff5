"""Named sets of scorers, with their weights."""

from collections.abc import Mapping

DEFAULT_POLICY = "least-fragmentation"
POLICIES: Mapping[str, Mapping[str, int]] = {
    DEFAULT_POLICY: {"LeastFragmentation": 1, "LinkQuality": 1},
    "pack": {"Pack": 1, "LinkQuality": 1},
    "spread": {"Spread": 1, "LinkQuality": 1},
    "best-fit": {"BestFit": 1},
}
