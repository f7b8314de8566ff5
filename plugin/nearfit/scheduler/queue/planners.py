"""Tracks which planners are alive, which one gets a workload, and which nodes each one tries first."""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable

LEASE_SECONDS = 10


class Planners:
    def __init__(self) -> None:
        self._renewed: dict[str, float] = {}
        self._turn = 0

    def renew(self, planner: str, now: float) -> None:
        self._renewed[planner] = now

    def suspend(self, planner: str) -> None:
        """The planner gets no more workloads until it renews its Lease."""
        self._renewed.pop(planner, None)

    def live(self, now: float) -> list[str]:
        self._renewed = {name: at for name, at in self._renewed.items() if now - at < LEASE_SECONDS}
        return sorted(self._renewed)

    def choose(self, now: float, busy: Iterable[str], former: str) -> str:
        """Returns the workload's former planner, or the least loaded one.

        Ties take turns, and an empty name means that no planner is alive.
        """
        live, loads = self.live(now), Counter(busy)
        if former in live or not live:
            return former if live else ""
        self._turn += 1
        start = self._turn % len(live)
        return min(live[start:] + live[:start], key=loads.__getitem__)


def owner(node: str, planners: Collection[str]) -> str:
    """With rendezvous hashing all planners agree, and one that joins or leaves moves only its own nodes."""
    return max(planners, key=lambda planner: hashlib.sha256(f"{planner} {node}".encode()).digest())
