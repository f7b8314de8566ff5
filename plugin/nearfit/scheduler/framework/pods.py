"""A pod, as much of it as scheduling needs."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from nearfit.model import names
from nearfit.model.allocation import Allocation
from nearfit.model.concurrency import ConcurrencyGroups
from nearfit.model.plan import read_plan, write_plan
from nearfit.model.request import (
    ContainerRequest,
    GpuPolicy,
    PlacementOptions,
    PodRequest,
    asks_for_percent_alone,
)
from nearfit.model.units import PodUid
from nearfit.scheduler.framework.affinity import Affinity, Expression


class GangName(NamedTuple):
    namespace: str
    name: str


@dataclass(frozen=True, slots=True)
class Pod:
    uid: PodUid
    namespace: str = ""
    name: str = ""
    node: str = ""
    """This is empty until the pod is bound."""
    cpu: int = 0
    """The CPU request, in millicores."""
    memory: int = 0
    limits: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    """By container, the limits on our resources and on whole GPUs."""
    concurrency_groups: ConcurrencyGroups = ()
    annotations: Mapping[str, str] = field(default_factory=dict)
    """Only nearfit's annotations are kept."""
    labels: Mapping[str, str] = field(default_factory=dict)
    owner: str = ""
    priority: int = 0
    created: float = 0
    started: float | None = None
    terminating: bool = False
    may_preempt: bool = True
    is_unevictable: bool = False
    """Evicting a static pod or a DaemonSet's pod frees nothing, because it would come back."""
    has_preferences: bool = False
    """The pod has soft affinity or spreading rules, which only kube-scheduler can weigh."""
    has_other_needs: bool = False
    """The pod needs something such as a host port, for which kube-scheduler may want other victims."""
    is_fully_modelled: bool = True
    """Our plugins can check all that the pod needs: it has no such need, no claim and no pod affinity."""
    affinity_selectors: tuple[tuple[Expression, ...], ...] = ()
    """The selectors of the pods that this pod must be near."""
    other_resources: tuple[tuple[str, int], ...] = ()
    """The requests for resources other than CPU, memory and ours."""
    affinity: Affinity = Affinity()  # noqa: RUF009
    scheduler: str = ""
    gates: tuple[str, ...] = ()
    is_unschedulable: bool = False
    running: bool = False
    models: frozenset[str] = frozenset()
    """The GPU models that the pod can use. Only a simulation's trace sets this."""

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def gang(self) -> GangName | None:
        return GangName(self.namespace, name) if (name := self.labels.get(names.POD_GROUP)) else None

    @property
    def needs_node_state(self) -> bool:
        return any(name != names.WHOLE_GPU for limits in self.limits.values() for name in limits)

    @property
    def whole_gpus(self) -> int:
        return self.total(names.WHOLE_GPU)

    @property
    def has_percent_alone(self) -> bool:
        return any(map(asks_for_percent_alone, self.limits.values()))

    @property
    def shape(self) -> Hashable:
        """A key that is equal for pods that fit the same places."""
        limits = tuple((name, tuple(some.items())) for name, some in self.limits.items())
        options = tuple(item for item in self.annotations.items() if item[0] not in names.WRITTEN_BY_US)
        owner = self.owner if names.HARD_CONSTRAINTS in self.annotations else ""
        return (
            self.cpu,
            self.memory,
            self.other_resources,
            limits,
            self.concurrency_groups,
            options,
            owner,
            self.affinity,
            self.priority,
            self.may_preempt,
        )

    def total(self, resource: str) -> int:
        """The largest sum over containers that run at the same time."""
        if not (each := {name: some[resource] for name, some in self.limits.items() if resource in some}):
            return 0
        return max(sum(each.get(name, 0) for name in phase) for phase in self.concurrency_groups or (each,))

    def request(self) -> PodRequest | None:
        """Returns None if the pod requests neither our resources nor whole GPUs.

        The result is not cached, since most pods never need it.
        """
        if not self.limits:
            return None
        if not self.needs_node_state:
            # The node runs a pod with only whole GPUs whatever its annotations say, so none is an error here.
            spreads = self.annotations.get(names.GPU_POLICY, "").strip().lower() == GpuPolicy.SPREAD
            options = PlacementOptions(
                gpu_policy=GpuPolicy.SPREAD if spreads else GpuPolicy.PACK,
                plan=read_plan(self.annotations.get(names.PLAN, "")),
            )
            return PodRequest(self.uid, (), options=options)
        containers = (ContainerRequest.from_limits(name, limits) for name, limits in self.limits.items())
        wanted = tuple(container for container in containers if container.gpus or container.host_memory)
        return PodRequest(
            self.uid, wanted, self.concurrency_groups, PlacementOptions.from_annotations(self.annotations)
        )

    def planned(self, node: str, allocation: Allocation | None) -> "Pod":
        plan = {names.PLAN: write_plan(allocation)} if allocation else {}
        return replace(self, node=node, annotations={**self.annotations, **plan})
