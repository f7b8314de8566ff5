"""Kubernetes' rules for which nodes a pod may be on, and for which pods a selector means."""

import operator
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

NAME_FIELD = "metadata.name "
"""Stands for a node's name among its labels. No label's key has a space."""
_INTEGER = re.compile("[+-]?[0-9]{1,18}")


class Expression(NamedTuple):
    key: str
    operator: str = "In"
    values: tuple[str, ...] = ()

    def holds(self, labels: Mapping[str, str]) -> bool:
        if compare := {"Gt": operator.gt, "Lt": operator.lt}.get(self.operator):
            both = labels.get(self.key, ""), "".join(self.values)
            return all(map(_INTEGER.fullmatch, both)) and compare(*map(int, both))
        is_there = labels.get(self.key) in self.values if self.operator.endswith("In") else self.key in labels
        return is_there == (self.operator in ("In", "Exists"))


def all_hold(expressions: Iterable[Expression], labels: Mapping[str, str]) -> bool:
    return all(expression.holds(labels) for expression in expressions)


class Taint(NamedTuple):
    """A taint that keeps new pods off the node."""

    key: str
    value: str = ""
    effect: str = "NoSchedule"


class Toleration(NamedTuple):
    key: str = ""
    value: str | None = None
    """None matches any value."""
    effect: str = ""

    def covers(self, taint: Taint) -> bool:
        return (
            self.key in ("", taint.key)
            and self.value in (None, taint.value)
            and self.effect in ("", taint.effect)
        )


class Affinity(NamedTuple):
    terms: tuple[tuple[Expression, ...], ...] = ((),)
    """A node must match every expression of at least one term."""
    tolerations: tuple[Toleration, ...] = ()

    def objection(self, labels: Mapping[str, str], taints: Iterable[Taint]) -> str:
        for taint in taints:
            if not any(toleration.covers(taint) for toleration in self.tolerations):
                return f"the pod does not tolerate the taint {taint.key}"
        matches = any(all_hold(term, labels) for term in self.terms)
        return "" if matches else "the pod's node selector or affinity does not match"
