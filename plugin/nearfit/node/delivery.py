"""How GPUs reach containers on this node: through CDI edits, through NVIDIA's runtime, or not at all.

docs/delivery.md has the rules. `nearfit node` and `nearfit doctor` both decide here.
"""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nearfit.config.device_plugin import DeliverySettings
from nearfit.host import cdi, toolkit
from nearfit.host.container_runtime import OLDEST_WITH_CDI, Runtime, RuntimeClient, handler_of
from nearfit.host.root import INVISIBLE_HOST, HostRoot
from nearfit.host.toolkit import REGENERATE, Source, Unusable
from nearfit.model.errors import NearfitError, quote
from nearfit.model.machine import Gpu, Machine, Pool
from nearfit.model.units import PodUid, join_ids

_INSTALL = (
    "Install the NVIDIA container toolkit on the node, "
    "and run 'nvidia-ctk cdi generate --output=/var/run/cdi/nvidia.yaml'."
)


class Undeliverable(NearfitError):
    """The container would start without its GPU."""


class NeedsClass(Undeliverable):
    """Only a pod with the runtime class of NVIDIA's runtime would get the GPU."""


class Route(NamedTuple):
    source: Source | None
    """None leaves the GPU to NVIDIA's runtime."""
    void: bool = False
    """NVIDIA's runtime would fail on the UUIDs in NVIDIA_VISIBLE_DEVICES, or inject a second time."""


class Finding(NamedTuple):
    text: str
    """The text ends with the fix."""
    blocks: bool = False


@dataclass(frozen=True, slots=True)
class Survey:
    """The container runtime and the CDI specs, as they were at one moment."""

    settings: DeliverySettings
    gpus: Sequence[Gpu]
    runtime: Runtime | str
    """The runtime's description, or why it could not be asked."""
    source: Source | None = None
    rejected: Sequence[str] = ()
    """Why each spec that cannot be used was passed over."""
    under_operator: bool = False
    """The GPU Operator's runtime looks UUIDs up in its management spec, which has none."""
    requires_spec: bool = False
    is_guess: bool = False
    """The source names files that we cannot find, and the runtime does not say whether it needs one."""

    @property
    def described(self) -> Runtime | None:
        return _described(self.runtime)

    @property
    def ignores_cdi(self) -> bool:
        return isinstance(self.runtime, Runtime) and self.runtime.ignores_cdi

    @property
    def needs_class(self) -> bool:
        """Without a source, a pod that names no runtime class is not known to get its GPU."""
        runtime = self.described
        if runtime is None or runtime.has_nvidia_hook or self.settings.gpu_backend != "nvml":
            return False
        return not runtime.nvidia_handlers.get(runtime.default_handler or "")

    def route(self, gpus: Sequence[Gpu], handler: str | None, *, by_cdi: bool = True) -> Route:
        """`handler` is None if it is not known, as for whole GPUs, which are allocated before the sandbox."""
        runtime = self.described
        if by_cdi and self.source and self.source.covers(gpus):
            return Route(self.source, self._is_void(handler))
        if self.requires_spec and by_cdi:
            raise Undeliverable(self._explain(gpus, "--toolkit-cdi requires one"))
        if runtime is None or runtime.has_nvidia_hook or self.settings.gpu_backend != "nvml":
            return Route(None)
        obeying = [name for name, obeys in runtime.nvidia_handlers.items() if obeys]
        if obeying and by_cdi and self.under_operator and self.needs_class:
            raise Undeliverable(self._explain(gpus, "the GPU Operator's runtime cannot do without one"))
        if handler in obeying or (obeying and handler is None):
            return Route(None)
        if obeying:
            lack = f"the pod does not run under the runtime handler {quote(obeying[0])}"
            raise NeedsClass(self._explain(gpus, lack, "Give the pod that handler's runtimeClassName. Or: "))
        lack = (
            "NVIDIA's runtime is set to ignore NVIDIA_VISIBLE_DEVICES"
            if runtime.nvidia_handlers
            else f"{runtime} has no NVIDIA runtime"
        )
        if not by_cdi:
            raise Undeliverable(
                f"{runtime} does not read the CDI specs in {self.settings.cdi_dir}, and {lack}. "
                "'nearfit doctor' says how to turn CDI on."
            )
        raise Undeliverable(self._explain(gpus, lack))

    def route_for_any_pod(self, gpus: Sequence[Gpu], *, by_cdi: bool) -> Route:
        """Without CDI no pod can be made to wait, so the route may then be one that needs a class."""
        route, runtime = self.route(gpus, None, by_cdi=by_cdi), self.described
        if route.source or not (by_cdi and runtime and self.needs_class):
            return route
        if self.source:
            # The other GPUs' CDI names void NVIDIA_VISIBLE_DEVICES, and a container may hold both kinds.
            raise Undeliverable(self._explain(gpus, "NVIDIA's runtime is not known to be the default"))
        return self.route(gpus, runtime.default_handler)

    def _is_void(self, handler: str | None) -> bool:
        runtime = self.described
        if runtime is None:
            return self.under_operator
        acting = [name for name, obeys in runtime.nvidia_handlers.items() if obeys or self.under_operator]
        return runtime.has_nvidia_hook or (bool(acting) if handler is None else handler in acting)

    def _uncovered(self, gpus: Sequence[Gpu]) -> list[Gpu]:
        return [gpu for gpu in gpus if not (self.source and self.source.covers([gpu]))]

    def _explain(self, gpus: Sequence[Gpu], lack: str, other_fix: str = "") -> str:
        bare = self._uncovered(gpus)
        if self.source and bare[0].minor is not None:
            fix = (
                f"The host has no /dev/nvidia{bare[0].minor}. Run 'nvidia-smi' on it, which makes that node."
            )
        else:
            fix = self.rejected[0] if self.rejected else _INSTALL
        return f"{_no_spec(bare)}, and {lack}. {other_fix}{fix}"

    def findings(self) -> Iterator[Finding]:
        if not self.gpus:
            return
        bare = self._uncovered(self.gpus)
        blocked = ""
        if bare:
            try:
                self.route(bare, None)
            except Undeliverable as error:
                yield Finding(blocked := f"Containers wait for their GPU. {error}", blocks=True)
            else:
                yield from self._doubts(bare)
        yield from (Finding(text) for text in self.rejected if text not in blocked)
        if source := self.source:
            if source.outdated:
                yield Finding(
                    f"{source.origin} is stale, or from another machine: {'; '.join(source.outdated)}. "
                    f"Containers get the device nodes that NVML names instead. {REGENERATE}"
                )
            if unchecked := join_ids(g.index for g in self.gpus if g.minor is None and source.covers([g])):
                yield Finding(
                    f"NVML gives no minor number for GPU {unchecked}, so {source.origin} is used unchecked. "
                    f"If it is older than the last boot, renew it. {REGENERATE}"
                )
            if source.omitted:
                yield Finding(
                    f"{source.origin} may have been cut short: it does not mount {quote(source.omitted[0])}, "
                    f"which is part of the driver. {REGENERATE}"
                )
            for gap in source.gaps:
                yield Finding(f"CUDA may not start with {source.origin}: {gap}. {REGENERATE}")

    def _doubts(self, bare: Sequence[Gpu]) -> Iterator[Finding]:
        runtime = self.described
        if self.settings.gpu_backend != "nvml":
            return
        if runtime is None:
            why = self.runtime if isinstance(self.runtime, str) else f"{self.runtime} does not say"
            yield Finding(
                f"{_no_spec(bare)}, and whether NVIDIA's runtime is in use cannot be told ({why}), so "
                "containers may start without their GPU. Generate a spec, or set --runtime-socket."
            )
        elif self.needs_class:
            handler = next(name for name, obeys in runtime.nvidia_handlers.items() if obeys)
            yield Finding(
                f"{_no_spec(bare)}, so pods may need the runtime class of the handler {quote(handler)}. "
                + _INSTALL
            )


def _no_spec(gpus: Sequence[Gpu]) -> str:
    return f"No NVIDIA toolkit CDI spec covers GPU {join_ids(gpu.index for gpu in gpus)}"


def _described(runtime: Runtime | str) -> Runtime | None:
    """None unless the runtime described its handlers. CRI-O lists them, but names no default."""
    if isinstance(runtime, str) or runtime.name not in OLDEST_WITH_CDI:
        return None
    return runtime if runtime.default_handler or runtime.name == "cri-o" else None


class Delivery:
    def __init__(self, settings: DeliverySettings, clock: Callable[[], float]) -> None:
        self._settings = settings
        self._client = RuntimeClient(settings, clock)
        self._handlers: dict[PodUid, str | None] = {}
        self._machine: Machine | None = None
        self.host = HostRoot(settings.host_root)
        self.specs = cdi.OtherSpecs([*settings.toolkit_cdi_dirs, settings.cdi_dir])
        self.survey = Survey(settings, (), "it was not asked")

    def refresh(self, machine: Machine) -> Survey:
        self.specs.refresh()
        self._machine = machine
        gpus = [gpu for gpu in machine.gpus if gpu.listed and gpu.pool is not Pool.NONE]
        runtime = self._client.runtime()
        source, rejected = self._choose(gpus, runtime, self.host)
        if is_guess := source is None and _described(runtime) is None:
            # We may be seeing a container's files instead of the host's, so leave the check to the runtime.
            source, _ = self._choose(gpus, runtime, INVISIBLE_HOST)
        under_operator = bool(self.specs.of_kind(toolkit.MANAGEMENT_KIND))
        rejected += self.specs.faults()
        required = self._settings.toolkit_cdi == "required"
        self.survey = Survey(
            self._settings, gpus, runtime, source, rejected, under_operator, required, is_guess
        )
        return self.survey

    def route_for_slice(self, pod: PodUid, gpus: Sequence[Gpu], machine: Machine) -> Route:
        """Looks again only if something has changed or is missing, which keeps placements quick."""
        survey = self.survey
        is_covered = survey.source and survey.source.covers(gpus)
        if self.specs.has_changed() or machine is not self._machine or not is_covered or survey.ignores_cdi:
            survey = self.refresh(machine)
        if survey.ignores_cdi:
            raise Undeliverable(
                f"{survey.runtime} ignores CDI, through which a slice gets its GPU. "
                "'nearfit doctor' says how to turn CDI on."
            )
        return survey.route(gpus, self._handler(pod))

    def has_nvidias_class(self, pod: PodUid) -> bool:
        """False until the pod has a sandbox."""
        runtime = self.survey.described
        return bool(runtime and runtime.nvidia_handlers.get(self._handler(pod) or ""))

    def forget_all_but(self, pods: Container[PodUid]) -> None:
        self._handlers = {pod: handler for pod, handler in self._handlers.items() if pod in pods}

    def _handler(self, pod: PodUid) -> str | None:
        runtime = self.survey.described
        if runtime and runtime.nvidia_handlers and not self._handlers.get(pod):
            self._handlers[pod] = handler_of(runtime, pod)
        return self._handlers.get(pod)

    def _choose(
        self, gpus: Sequence[Gpu], runtime: Runtime | str, host: HostRoot
    ) -> tuple[Source | None, list[str]]:
        """The first source that covers the most GPUs, and why others cannot be used."""
        settings, sources, rejected = self._settings, list[Source | None](), []
        if not gpus or settings.gpu_backend != "nvml":
            return None, []
        for kind in (toolkit.TOOLKIT_KIND, toolkit.MANAGEMENT_KIND):
            for path, spec in reversed(self.specs.of_kind(kind).items()):
                try:
                    sources.append(toolkit.from_spec(path, spec, gpus, host, settings.sys_root))
                except Unusable as error:
                    rejected.append(str(error))
        nvidia_is_default = (
            isinstance(runtime, Runtime) and runtime.default_handler in runtime.nvidia_handlers
        )
        if settings.driver_dir and settings.toolkit_cdi != "required" and not nvidia_is_default:
            try:
                sources.append(toolkit.from_driver_dir(settings.driver_dir, gpus, host))
            except Unusable as error:
                rejected.append(str(error))
        # A source with gaps is a last resort, used only where we cannot tell if a better one will come.
        can_tell = _described(runtime) is not None and host.is_visible
        usable = []
        for source in filter(None, sources):
            if not source.gpus:
                rejected.append(
                    f"{source.origin} has no device node that this node's GPUs have. {REGENERATE}"
                )
            elif source.gaps and can_tell:
                rejected.append(f"CUDA would not start with {source.origin}: {source.gaps[0]}. {REGENERATE}")
            else:
                usable.append(source)
        return max(usable, key=lambda s: (not s.gaps, len(s.gpus)), default=None), rejected
