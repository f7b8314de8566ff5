"""Which whole GPUs nearfit advises the kubelet to take."""

from collections.abc import Collection, Iterator, Sequence, Set
from typing import NamedTuple

from nearfit.kube.pods import NodePods
from nearfit.model import names
from nearfit.model.allocation import SLICES, WHOLE_GPUS
from nearfit.model.plan import read_plan
from nearfit.model.request import ContainerRequest, InvalidRequest
from nearfit.model.state import NodeState
from nearfit.model.units import GpuUuid, PodUid
from nearfit.placement.whole import choose_whole


class Expected(NamedTuple):
    """What the pods that are bound to the node, and have no allocation yet, will want."""

    has_whole_pod: bool = False
    whole_plans: Sequence[Set[GpuUuid]] = ()
    for_slices: Set[GpuUuid] = frozenset()

    @classmethod
    def of(cls, api: NodePods, state: NodeState) -> "Expected":
        """Anyone can write a plan, so it counts only for as many GPUs as its pod requests."""
        has_whole_pod, whole_plans, for_slices = False, [], set[GpuUuid]()
        for pod in api.unfinished():
            uid = PodUid(pod.api_uid)
            wants_whole = pod.whole_gpus > 0 and uid not in state.of(WHOLE_GPUS)
            wants_slices = bool(pod.limits) and uid not in state.of(SLICES)
            has_whole_pod |= wants_whole
            if (wants_whole or wants_slices) and (plan := read_plan(pod.annotations.get(names.PLAN, ""))):
                if wants_whole:
                    whole_plans.append(frozenset(plan.gpus.get(names.WHOLE_GPU, ())[: pod.whole_gpus]))
                for container, limits in pod.limits.items() if wants_slices else ():
                    try:
                        count = ContainerRequest.from_limits(container, limits).gpus
                    except InvalidRequest:
                        continue
                    for_slices.update(plan.gpus.get(container, ())[:count])
        return cls(has_whole_pod, whole_plans, for_slices)


def advise(
    state: NodeState,
    available: Sequence[GpuUuid],
    required: Sequence[GpuUuid],
    size: int,
    avoid: Sequence[Collection[str]],
    expected: Expected,
) -> tuple[GpuUuid, ...]:
    """`avoid` has sets of GPUs to leave out while enough remain, the worst first."""
    for unwanted in (*avoid, expected.for_slices):
        if len(rest := [uuid for uuid in available if uuid not in unwanted or uuid in required]) >= size:
            available = rest
    planned = next(_planned(available, required, size, expected), available)
    return choose_whole(state.machine, planned, size, required)


def _planned(
    available: Sequence[GpuUuid], required: Sequence[GpuUuid], size: int, expected: Expected
) -> Iterator[Sequence[GpuUuid]]:
    """The call names no pod, but the plan of any pod that wants as many GPUs leaves the same ones idle."""
    for some in sorted(
        ([uuid for uuid in available if uuid in plan] for plan in expected.whole_plans), key=len
    ):
        if len(some) >= size and set(some).issuperset(required):
            yield some
