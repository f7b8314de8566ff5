"""Decides which pods may be preempted. The checks run in order, and the first objection is the reason."""

from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nearfit.model import names
from nearfit.model.units import PodUid
from nearfit.scheduler.framework.affinity import all_hold
from nearfit.scheduler.framework.pods import Pod


class DisruptionBudget(NamedTuple):
    namespace: str
    name: str
    allowed: int
    selects: Callable[[Mapping[str, str]], bool]


@dataclass(frozen=True, slots=True)
class PreemptionRules:
    now: float
    protected_for: float = 0
    """For how many seconds after its start a pod is protected."""
    budgets: Mapping[str, Collection[DisruptionBudget]] = field(default_factory=dict)
    """The disruption budgets, by namespace."""
    reserved: Container[PodUid] = ()
    collateral_victims: Callable[[list[Pod], Container[PodUid]], list[Pod]] = lambda victims, reserved: []
    """Returns the members of gangs that would have to be evicted along with the victims."""
    taken: tuple[Pod, ...] = ()
    """The victims of the gang's earlier pods."""
    only_waits: bool = False
    """No pod is evicted. The search only picks which pods with our resources to wait for."""

    def budgets_of(self, pod: Pod) -> list[DisruptionBudget]:
        return [budget for budget in self.budgets.get(pod.namespace, ()) if budget.selects(pod.labels)]

    def allow_together(self, victims: Iterable[Pod]) -> bool:
        taken = Counter(budget for pod in victims for budget in self.budgets_of(pod))
        return all(count <= budget.allowed for budget, count in taken.items())


def _unevictable(victim: Pod, preemptor: Pod, rules: PreemptionRules) -> str:
    return "it would come back" if victim.is_unevictable else ""


def _unbound(victim: Pod, preemptor: Pod, rules: PreemptionRules) -> str:
    return "it is not bound yet" if victim.uid in rules.reserved else ""


def _needed(victim: Pod, preemptor: Pod, rules: PreemptionRules) -> str:
    is_required = any(all_hold(selector, victim.labels) for selector in preemptor.affinity_selectors)
    return "the preemptor needs it" if is_required or (victim.gang and victim.gang == preemptor.gang) else ""


def _annotated(victim: Pod, preemptor: Pod, rules: PreemptionRules) -> str:
    word = victim.annotations.get(names.PREEMPTIBLE, "true").strip().lower()
    # Any other value was most likely meant to protect the pod.
    return "" if word in ("true", "yes", "1", "") else f"it has {names.PREEMPTIBLE}: false"


def _newly_started(victim: Pod, preemptor: Pod, rules: PreemptionRules) -> str:
    is_new = victim.started is None or rules.now - victim.started < rules.protected_for
    return "it has only just started" if rules.protected_for and is_new else ""


def _priority(victim: Pod, preemptor: Pod, rules: PreemptionRules) -> str:
    return "its priority is not lower" if victim.priority >= preemptor.priority else ""


def _budgeted(victim: Pod, preemptor: Pod, rules: PreemptionRules) -> str:
    budgets = rules.budgets_of(victim)
    # The API server refuses to evict a pod that has two budgets.
    return (
        "its disruption budget forbids it" if len(budgets) > 1 or not rules.allow_together([victim]) else ""
    )


_CHECKS = (_priority, _unevictable, _unbound, _needed, _annotated, _newly_started, _budgeted)


def protection(victim: Pod, preemptor: Pod, rules: PreemptionRules) -> str:
    """Returns why the pod may not be evicted, or an empty string if it may."""
    if rules.only_waits:
        is_in_vain = _unevictable(victim, preemptor, rules) or _needed(victim, preemptor, rules)
        return is_in_vain if victim.limits else "it holds none of nearfit's resources"
    return next(filter(None, (check(victim, preemptor, rules) for check in _CHECKS)), "")


def with_collateral(chosen: Sequence[Pod], preemptor: Pod, rules: PreemptionRules) -> list[Pod] | None:
    """Adds the rest of any gang that cannot run without these victims.

    Returns None if one of them is protected.
    """
    others = rules.collateral_victims([*rules.taken, *chosen], rules.reserved)
    if any(protection(other, preemptor, rules) for other in others):
        return None
    return [*chosen, *others] if rules.allow_together([*rules.taken, *chosen, *others]) else None


def victim_cost(victims: Collection[Pod]) -> tuple[float, ...]:
    """Lower is better.

    In order, it prefers no victim, the lowest top priority, the lowest sum of priorities, the fewest victims,
    and the latest start.
    """
    if not victims:
        return (0,)
    earliest = min(float("inf") if pod.started is None else pod.started for pod in victims)
    return (
        1,
        max(pod.priority for pod in victims),
        sum(pod.priority + 2**31 for pod in victims),
        len(victims),
        -earliest,
    )
