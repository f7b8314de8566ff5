"""The CDI names of whole GPUs. They belong to no pod, so containers can restart while we are down."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from nearfit.config.device_plugin import DeliverySettings
from nearfit.host import cdi, toolkit
from nearfit.host.container_runtime import Runtime
from nearfit.model.machine import Gpu, Machine
from nearfit.model.state import NodeState
from nearfit.model.units import GpuUuid, PodUid
from nearfit.node.delivery import Delivery, NeedsClass, Route, Survey, Undeliverable
from nearfit.node.frontends.deviceplugin.slice_specs import GPU_PERCENT

# NVIDIA's plugin uses this kind, and the kubelet replays a pod's old reply after a change of plugin.
_KIND = "k8s.device-plugin.nvidia.com/gpu"
# If the node goes back to NVIDIA's plugin, that plugin overwrites a spec of this name.
_NVIDIAS_FILE = "k8s.device-plugin.nvidia.com-gpu.json"


def whole_cdi_name(uuid: str) -> str:
    return f"{_KIND}={uuid}"


class Defined(NamedTuple):
    by_cdi: frozenset[GpuUuid] = frozenset()
    """The GPUs whose names `Allocate` returns."""
    obstacles: Mapping[GpuUuid, str] = {}
    """Why a GPU cannot be delivered."""
    cdi_works: bool = False
    """The runtime is known to refuse a container whose CDI name is not defined."""
    warnings: Sequence[str] = ()


class _CdiSupport(NamedTuple):
    survey: Survey
    """As it applies to whole GPUs."""
    asked_for: bool
    """The operator chose cdi-cri."""
    may_work: bool
    is_known_to_work: bool


class WholeSpecs:
    def __init__(self, settings: DeliverySettings, delivery: Delivery) -> None:
        self._settings, self._delivery = settings, delivery
        self._shared = settings.cdi_dir / _NVIDIAS_FILE
        self._own = settings.cdi_dir / f"{cdi.OUR_PREFIX}whole-gpus.json"
        self._for_class: Set[GpuUuid] = frozenset()
        """GPUs whose obstacle does not stop a pod that has the class of NVIDIA's runtime."""
        self.defined = Defined()

    def obstacle(self, pod: PodUid, uuid: GpuUuid) -> str | None:
        if uuid in self._for_class and self._delivery.has_nvidias_class(pod):
            return None
        return self.defined.obstacles.get(uuid)

    def define(self, machine: Machine, state: NodeState, held: Set[str], *, contested: bool) -> None:
        """GPUs in `held` are defined too, since their containers may restart after the settings change."""
        gpus = [gpu for gpu in machine.gpus if gpu.can_be_whole or gpu.uuid in held]
        survey, asked_for, may_work, cdi_works = self._cdi_support()

        theirs, stale = self.nvidias_specs(gpus, contested=contested)
        owners = {GpuUuid(device.name): path for path, spec in theirs.items() for device in spec.devices}
        # Two specs in one directory that define a name make it resolve to nothing. So a good one of NVIDIA's
        # plugin is used as it is, and we define a stale one's names again, which overrides or disables them.
        taken = {uuid for uuid, path in owners.items() if contested or path not in stale}
        routes, errors = _routes(survey, [gpu for gpu in gpus if gpu.uuid not in taken], by_cdi=may_work)
        obstacles = {uuid: str(error) for uuid, error in errors.items()}
        in_force = {path: text for path, text in stale.items() if contested or not self._overrides(path)}
        blocked = {g.uuid: in_force[owners[g.uuid]] for g in gpus if owners.get(g.uuid) in in_force}
        obstacles |= blocked
        self._for_class = {uuid for uuid in errors.keys() - blocked if isinstance(errors[uuid], NeedsClass)}
        routes |= dict.fromkeys(self._held_with_nvidias_class(state), Route(None))
        # NVIDIA's runtime delivers the others through the variable alone, as it does for NVIDIA's plugin.
        needs_names = {uuid for uuid, route in routes.items() if route.source} | obstacles.keys()
        needs_names |= taken if survey.source or _is_blocked(survey, gpus) else set()
        by_cdi = frozenset(gpu.uuid for gpu in gpus if asked_for or (may_work and gpu.uuid in needs_names))
        warnings = [*stale.values(), *(() if may_work else obstacles.values())]
        # Before the write: if that fails, containers must wait for these names.
        self.defined = Defined(by_cdi, obstacles, cdi_works, warnings)
        if machine.complete or any(gpu.listed for gpu in machine.gpus):
            named = by_cdi | held
            self._write({uuid: route for uuid, route in routes.items() if uuid in named}, theirs)

    def _cdi_support(self) -> _CdiSupport:
        survey, asked_for = self._delivery.survey, "cdi-cri" in self._settings.device_list_strategy
        if not asked_for:
            survey = replace(survey, requires_spec=False, source=None if survey.is_guess else survey.source)
        runtime = survey.runtime if isinstance(survey.runtime, Runtime) else None
        reads_ours = not runtime or runtime.reads_specs_in(self._settings.cdi_dir)
        may_work = not survey.ignores_cdi and (asked_for or reads_ours)
        return _CdiSupport(
            survey, asked_for, may_work, may_work and (asked_for or survey.described is not None)
        )

    def _held_with_nvidias_class(self, state: NodeState) -> Iterator[GpuUuid]:
        """Their names carry no device, so each exists only while all its holders have the runtime class."""
        for uuid in self._for_class:
            holders = state.whole_holders(uuid)
            if holders and all(map(self._delivery.has_nvidias_class, holders)):
                yield uuid

    def nvidias_specs(
        self, gpus: Sequence[Gpu], *, contested: bool
    ) -> tuple[dict[Path, cdi.Spec], dict[Path, str]]:
        """The specs of NVIDIA's plugin that stay, and for each that is stale, why it must not be used."""
        theirs, stale = {}, {}
        for path, spec in self._delivery.specs.of_kind(_KIND).items():
            if _is_ours(spec):
                continue
            named = [gpu for gpu in gpus if gpu.listed and any(d.name == gpu.uuid for d in spec.devices)]
            try:
                source = toolkit.from_spec(path, spec, named, self._delivery.host, self._settings.sys_root)
                cause = "; ".join(source.outdated)
            except toolkit.Unusable:
                cause = "it names files that are not on the host"
            if named and cause:
                if path == self._shared and not contested:
                    continue  # Ours takes its place.
                stale[path] = (
                    f"{path}, which NVIDIA's device plugin wrote, is stale: {cause}. Remove that file."
                )
            theirs[path] = spec
        return theirs, stale

    def _overrides(self, path: Path) -> bool:
        runtime = self._delivery.survey.described
        return runtime is not None and runtime.prefers(self._settings.cdi_dir, path.parent)

    def _write(self, routes: Mapping[GpuUuid, Route], theirs: Mapping[Path, cdi.Spec]) -> None:
        source = next((route.source for route in routes.values() if route.source), None)
        devices = [
            cdi.Device(
                uuid,
                cdi.merge(
                    [route.source.gpus[uuid]] if route.source else [],
                    {GPU_PERCENT: "100"} | ({cdi.VISIBLE_DEVICES: "void"} if route.void else {}),
                ),
            )
            for uuid, route in routes.items()
        ]
        target = None if not devices else self._own if self._shared in theirs else self._shared
        written = self._delivery.specs.of_kind(_KIND).keys() - theirs.keys()
        for path in {self._own, *written & {self._shared}} - {target}:
            path.unlink(missing_ok=True)
        if target:
            version, common = (
                (source.version, source.common or None) if source else (cdi.OLDEST_VERSION, None)
            )
            cdi.write_spec(target, cdi.Spec(version, _KIND, devices, common))


def _routes(
    survey: Survey, gpus: Sequence[Gpu], *, by_cdi: bool
) -> tuple[dict[GpuUuid, Route], dict[GpuUuid, Undeliverable]]:
    """One route for them all where there is one, since a container may hold any of them together."""
    listed = [gpu for gpu in gpus if gpu.listed]
    errors = {g.uuid: Undeliverable(f"NVML does not list GPU {g.index}.") for g in gpus if not g.listed}
    with contextlib.suppress(Undeliverable):
        route = survey.route_for_any_pod(listed, by_cdi=by_cdi) if listed else Route(None)
        return {gpu.uuid: route for gpu in listed}, errors
    routes = {}
    for gpu in listed:
        try:
            routes[gpu.uuid] = survey.route_for_any_pod([gpu], by_cdi=by_cdi)
        except Undeliverable as error:
            errors[gpu.uuid] = error
    return routes, errors


def _is_blocked(survey: Survey, gpus: Sequence[Gpu]) -> bool:
    return bool(_routes(survey, gpus, by_cdi=True)[1])


def _is_ours(spec: cdi.Spec) -> bool:
    return any(GPU_PERCENT in cdi.environment(device.container_edits) for device in spec.devices)
