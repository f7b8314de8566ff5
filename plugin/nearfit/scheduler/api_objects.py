"""Pods, nodes and disruption budgets as the API server writes them, cut down to what scheduling needs."""

import functools
import sys
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from typing import Any

import msgspec
from msgspec import field

from nearfit.formats import annotation
from nearfit.model import concurrency, names
from nearfit.model.errors import NearfitError, quote
from nearfit.model.quantities import parse_quantity
from nearfit.model.units import PodUid
from nearfit.scheduler.framework.affinity import NAME_FIELD, Affinity, Expression, Taint, Toleration, all_hold
from nearfit.scheduler.framework.node_info import GPU_RESOURCES, SLICE_RESOURCES, Node
from nearfit.scheduler.framework.pods import Pod
from nearfit.scheduler.framework.victims import DisruptionBudget

PODS = "/api/v1/pods"
UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"

_OURS = (*names.COUNTED_RESOURCES, names.WHOLE_GPU)
_KNOWN = frozenset({*_OURS, "cpu", "memory"})
# Sums of amounts must fit in the table's 64 bits.
_LARGEST = 1 << 50
_ANYWHERE = Affinity()


class _Object(msgspec.Struct, rename="camel", gc=False):
    pass


class _Owner(_Object):
    uid: str = ""
    kind: str = ""
    controller: bool = False


class _Metadata(_Object):
    name: str
    uid: str = ""
    namespace: str = "default"
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: list[_Owner] = []
    creation_timestamp: datetime | None = None
    deletion_timestamp: str | None = None


class _Resources(_Object):
    requests: dict[str, str | int] = {}
    limits: dict[str, str | int] = {}


class _Port(_Object):
    host_port: int = 0


class _Container(_Object):
    name: str
    restart_policy: str = ""
    resources: _Resources = field(default_factory=_Resources)
    ports: list[_Port] = []


class _Rule(_Object):
    when_unsatisfiable: str = ""


class _Expression(_Object):
    key: str
    operator: str
    values: tuple[str, ...] = ()


class _Selector(_Object):
    match_labels: dict[str, str] = {}
    match_expressions: list[_Expression] = []
    match_fields: list[_Expression] = []

    @property
    def expressions(self) -> tuple[Expression, ...]:
        return (
            *(Expression(key, values=(text,)) for key, text in self.match_labels.items()),
            *(Expression(e.key, e.operator, e.values) for e in self.match_expressions),
            *(Expression(NAME_FIELD, e.operator, e.values) for e in self.match_fields),
        )


class _Terms(_Object):
    node_selector_terms: list[_Selector] = []


class _Taint(_Object):
    """A taint or a toleration."""

    key: str = ""
    value: str = ""
    effect: str = ""
    operator: str = "Equal"


class _PodTerm(_Object):
    label_selector: _Selector | None = None


class _Volume(_Object):
    persistent_volume_claim: _Object | None = None
    ephemeral: _Object | None = None


class _Gate(_Object):
    name: str


class _PodSpec(_Object):
    containers: list[_Container]
    init_containers: list[_Container] = []
    resources: _Resources = field(default_factory=_Resources)
    overhead: dict[str, str] = {}
    node_name: str = ""
    scheduler_name: str = ""
    priority: int = 0
    preemption_policy: str = ""
    affinity: dict[str, dict[str, Any]] = {}
    topology_spread_constraints: list[_Rule] = []
    node_selector: dict[str, str] = {}
    tolerations: list[_Taint] = []
    scheduling_gates: list[_Gate] = []
    volumes: list[_Volume] = []
    resource_claims: list[_Object] = []


class _Condition(_Object):
    type: str
    reason: str = ""


class _PodStatus(_Object):
    phase: str = ""
    start_time: datetime | None = None
    conditions: list[_Condition] = []


class ApiPod(_Object):
    metadata: _Metadata
    spec: _PodSpec
    status: _PodStatus = field(default_factory=_PodStatus)


@functools.lru_cache(4096)
def amount(quantity: str | int, scale: int = 1) -> int:
    return min(max(0, parse_quantity(str(quantity), scale) or 0), _LARGEST)


def unreadable_limit(found: ApiPod) -> str:
    """Explains a limit that is not a number. The API server admits none, and `as_pod` reads one as 0."""
    every = (c.resources.limits for c in (*found.spec.init_containers, *found.spec.containers))
    ours = ((name, str(limits[name])) for limits in every for name in _OURS if name in limits)
    bad = ((name, text) for name, text in ours if (size := parse_quantity(text, 1)) is None or size < 0)
    return next((f"{name} is {quote(text)}. Write a whole number." for name, text in bad), "")


def read_pod(raw: msgspec.Raw) -> Pod:
    return as_pod(msgspec.json.decode(raw, type=ApiPod))


def as_pod(found: ApiPod) -> Pod:
    metadata, spec, status = found.metadata, found.spec, found.status
    every = [*spec.init_containers, *spec.containers]
    init = tuple((c.name, c.restart_policy == "Always") for c in spec.init_containers)
    order = _concurrency_groups(init, tuple(c.name for c in spec.containers))
    limits = {
        c.name: {name: n for name in _OURS if (n := amount(c.resources.limits.get(name, 0)))} for c in every
    }
    owner = next((owner for owner in metadata.owner_references if owner.controller), _Owner())
    # A node knows a static pod by this hash. Any author can write the annotation and the owner, but the
    # API server's UIDs have dashes, so no pod can take the place of one of those.
    claimed = metadata.annotations.get("kubernetes.io/config.mirror", "")
    mirror_of = claimed if owner.kind == "Node" and "-" not in claimed else None

    def request(resource: str, scale: int) -> int:
        each = {c.name: amount(c.resources.requests.get(resource, 0), scale) for c in every}
        own = amount(spec.resources.requests.get(resource, 0), scale) or max(
            sum(each[name] for name in phase) for phase in order
        )
        return min(own + amount(spec.overhead.get(resource, 0), scale), _LARGEST)

    rules = {rule.when_unsatisfiable for rule in spec.topology_spread_constraints}
    has_port = any(port.host_port for c in every for port in c.ports)
    has_other_needs = has_port or "DoNotSchedule" in rules or bool(_required(spec, "podAntiAffinity"))
    has_claims = spec.resource_claims or any(v.persistent_volume_claim or v.ephemeral for v in spec.volumes)
    further = sorted({name for c in every for name in c.resources.requests} - _KNOWN)
    return Pod(
        PodUid(mirror_of or metadata.uid),
        sys.intern(metadata.namespace),
        metadata.name,
        sys.intern(spec.node_name),
        request("cpu", 1000),
        request("memory", 1),
        {name: amounts for name, amounts in limits.items() if amounts},
        order,
        {
            sys.intern(key): sys.intern(text)
            for key, text in metadata.annotations.items()
            if key.startswith(names.PREFIX) and key != names.WOKEN
        },
        _interned(metadata.labels),
        sys.intern(owner.uid),
        spec.priority,
        metadata.creation_timestamp.timestamp() if metadata.creation_timestamp else 0,
        status.start_time.timestamp() if status.start_time else None,
        terminating=metadata.deletion_timestamp is not None,
        may_preempt=spec.preemption_policy != "Never",
        is_unevictable=owner.kind in ("Node", "DaemonSet"),
        has_preferences="ScheduleAnyway" in rules
        or any(key.startswith("preferred") for some in spec.affinity.values() for key in some),
        has_other_needs=has_other_needs,
        is_fully_modelled=not (has_other_needs or _required(spec, "podAffinity") or has_claims),
        affinity_selectors=() if spec.node_name else _affinity_selectors(spec),
        other_resources=tuple((sys.intern(name), size) for name in further if (size := request(name, 1))),
        affinity=_ANYWHERE if spec.node_name else _affinity(spec),
        scheduler=sys.intern(spec.scheduler_name),
        gates=tuple(sys.intern(gate.name) for gate in spec.scheduling_gates),
        running=status.phase == "Running",
        is_unschedulable=any(c.reason == "Unschedulable" for c in status.conditions),
    )


def _affinity(spec: _PodSpec) -> Affinity:
    selector = _Selector(spec.node_selector).expressions
    required = _required(spec, "nodeAffinity")
    terms = msgspec.convert(required, _Terms).node_selector_terms if required else None
    return Affinity(
        (selector,) if terms is None else tuple(selector + t.expressions for t in terms if t.expressions),
        tuple(
            Toleration(t.key, t.value if t.operator == "Equal" else None, t.effect) for t in spec.tolerations
        ),
    )


def _required(spec: _PodSpec, kind: str) -> Any:
    return spec.affinity.get(kind, {}).get("requiredDuringSchedulingIgnoredDuringExecution")


def _affinity_selectors(spec: _PodSpec) -> tuple[tuple[Expression, ...], ...]:
    terms = msgspec.convert(_required(spec, "podAffinity") or [], list[_PodTerm])
    return tuple(term.label_selector.expressions for term in terms if term.label_selector)


@functools.lru_cache(4096)
def _concurrency_groups(
    init: tuple[tuple[str, bool], ...], containers: tuple[str, ...]
) -> concurrency.ConcurrencyGroups:
    return concurrency.from_spec(init, containers)


class _NodeStatus(_Object):
    allocatable: dict[str, str] = {}


class _NodeSpec(_Object):
    taints: list[_Taint] = []
    unschedulable: bool = False


class ApiNode(_Object):
    metadata: _Metadata
    spec: _NodeSpec = field(default_factory=_NodeSpec)
    status: _NodeStatus = field(default_factory=_NodeStatus)


def read_node(raw: msgspec.Raw) -> Node:
    found = msgspec.json.decode(raw, type=ApiNode)
    name, has = sys.intern(found.metadata.name), found.status.allocatable
    cpu, memory, pods = (has.get(key, _LARGEST) for key in ("cpu", "memory", "pods"))
    taints = [Taint(t.key, t.value, t.effect) for t in found.spec.taints if t.effect != "PreferNoSchedule"]
    node = Node(
        name,
        amount(cpu, 1000),
        amount(memory),
        amount(pods),
        whole_gpus=amount(has.get(names.WHOLE_GPU, 0)),
        labels=_interned(found.metadata.labels) | {NAME_FIELD: name},
        other_resources=tuple(
            (sys.intern(key), amount(size)) for key, size in has.items() if key not in _KNOWN
        ),
        taints=(*taints, *[Taint("node.kubernetes.io/unschedulable")] * found.spec.unschedulable),
    )
    if (text := found.metadata.annotations.get(names.BOOKS)) is None:
        return replace(
            node,
            state_error=f"the node has no {names.BOOKS} annotation; is the nearfit DaemonSet running there?",
        )
    try:
        published = annotation.decode(text)
    except NearfitError as error:
        return replace(node, state_error=str(error))
    node = replace(node, state=published.state, published=published.time)
    return replace(node, unserved=_unserved(has, GPU_RESOURCES if node.has_one_pool else SLICE_RESOURCES))


def _unserved(allocatable: Mapping[str, str], ours: tuple[str, ...]) -> tuple[str, ...]:
    """The kubelet reports 0 for each resource of a plugin that is down. Some at 0 may only be in use."""
    if not any(amount(allocatable.get(name, 0)) for name in ours):
        return ours
    return tuple(name for name in ours if name not in allocatable)


def _interned(labels: Mapping[str, str]) -> dict[str, str]:
    return {sys.intern(key): sys.intern(text) for key, text in labels.items()}


class _BudgetSpec(_Object):
    selector: _Selector | None = None


class _BudgetStatus(_Object):
    disruptions_allowed: int = 0


class _Budget(_Object):
    metadata: _Metadata
    spec: _BudgetSpec = field(default_factory=_BudgetSpec)
    status: _BudgetStatus = field(default_factory=_BudgetStatus)


def read_budget(raw: msgspec.Raw) -> DisruptionBudget:
    found = msgspec.json.decode(raw, type=_Budget)
    expressions = found.spec.selector.expressions if found.spec.selector else None

    def selects(labels: Mapping[str, str]) -> bool:
        return expressions is not None and all_hold(expressions, labels)

    return DisruptionBudget(
        found.metadata.namespace, found.metadata.name, found.status.disruptions_allowed, selects
    )
