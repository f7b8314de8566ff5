"""A plugin's verdict on a pod or a node."""

from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple


class Code(IntEnum):
    """In a merge, the highest wins."""

    SKIP = 0
    """The plugin does not apply to this pod, and is not called again."""
    SUCCESS = 1
    UNSCHEDULABLE = 2
    UNRESOLVABLE = 3
    """Preempting would not help."""
    ERROR = 4


class Status(NamedTuple):
    code: Code = Code.SUCCESS
    reasons: tuple[str, ...] = ()

    @property
    def failed(self) -> bool:
        return self.code > Code.SUCCESS

    @property
    def message(self) -> str:
        return "; ".join(self.reasons)


SUCCESS, SKIP = Status(), Status(Code.SKIP)


def unschedulable(reason: str) -> Status:
    return Status(Code.UNSCHEDULABLE, (reason,))


def unresolvable(reason: str) -> Status:
    return Status(Code.UNRESOLVABLE, (reason,))


def merge(statuses: Iterable[Status]) -> Status:
    each = [SUCCESS, *statuses]
    return Status(
        max(status.code for status in each), tuple(dict.fromkeys(r for s in each for r in s.reasons))
    )
