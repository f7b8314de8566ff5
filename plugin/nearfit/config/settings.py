"""Every setting, declared once. Flags, variables, config keys and help all come from here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple, TypeVar

from nearfit.config import values
from nearfit.config.values import Address, GpuSelection, Reserve
from nearfit.model.errors import NearfitError, closest, quote

SWITCH = "[true|false]"

_Settings = TypeVar("_Settings")


class Option(NamedTuple):
    default: str
    metavar: str
    parse: Callable[[str], object]
    help: str


def _directory(default: str, help: str) -> Option:
    return Option(default, "DIR", values.path, help)


def _one_of(*words: str, help: str) -> Option:
    return Option(words[0], "|".join(words), values.choice(*words), help)


def _switch(default: str, help: str) -> Option:
    return Option(default, SWITCH, values.switch, help)


@dataclass(frozen=True, slots=True)
class Settings:
    apis: Annotated[
        frozenset[str],
        Option(
            "device-plugin",
            "LIST",
            values.choices("device-plugin", "qrm"),
            "The APIs to serve: device-plugin, qrm or both.",
        ),
    ]
    whole_gpus: Annotated[
        GpuSelection,
        Option(
            "none",
            "LIST",
            values.gpu_selection,
            "GPUs to offer as nvidia.com/gpu instead of in slices: none, all, or indexes or UUIDs.",
        ),
    ]
    device_list_strategy: Annotated[
        frozenset[str],
        Option(
            "envvar",
            "LIST",
            values.choices("envvar", "cdi-cri"),
            "How whole GPUs reach the runtime: envvar, cdi-cri or both.",
        ),
    ]
    gpu_backend: Annotated[str, _one_of("nvml", "simulated", "none", help="Where GPUs come from.")]
    simulated_gpus: Annotated[
        tuple[int, ...],
        Option("80Gi,80Gi,80Gi,80Gi", "SIZES", values.sizes, "The GPUs of --gpu-backend=simulated."),
    ]
    unified_gpu_memory: Annotated[
        int,
        Option(
            "0",
            "SIZE",
            values.quantity,
            "Host memory to slice for each GPU that has none of its own. At 0, such a GPU is offered whole.",
        ),
    ]
    reserved_memory: Annotated[
        Reserve,
        Option("1Gi", "SIZES", values.reserve, "Kept back on each NUMA node: 2Gi, or 0=4Gi,1=2Gi."),
    ]
    api_server: Annotated[
        str,
        _one_of("auto", "none", help="With none, pods' annotations and labels are not read."),
    ]
    reboot_grace: Annotated[
        float,
        Option(
            "5m", "TIME", values.duration(0, 86400), "How long grants wait for their pods after a reboot."
        ),
    ]
    placement_timeout: Annotated[
        float | None,
        Option(
            "none",
            "TIME",
            values.optional_duration(1, 604800),
            "Evict a pod that waits longer for its grant.",
        ),
    ]
    node_labels: Annotated[bool, _switch("true", "Label the node with its GPUs' model, memory and count.")]
    publish_books: Annotated[
        bool, _switch("true", "Put its GPUs and grants on the node object, for the scheduler.")
    ]
    ignored_xids: Annotated[
        frozenset[int],
        Option(
            "catalog,109",
            "LIST",
            values.xids,
            "Xids that leave a GPU healthy: none, all, or a list, in which catalog is the harmless ones.",
        ),
    ]
    quiet_period: Annotated[
        float,
        Option(
            "1m",
            "TIME",
            values.duration(0.1, 86400),
            "How long a GPU must be free of errors to be healthy again.",
        ),
    ]
    driver_limits: Annotated[bool, _switch("true", "Cap each slice's memory in the driver, where it can.")]
    overrun_grace: Annotated[
        float,
        Option("30s", "TIME", values.duration(0, 86400), "How long a container may be over its GPU memory."),
    ]
    evict_overruns: Annotated[bool, _switch("false", "Evict a pod that is over its GPU memory for longer.")]
    mps_pipe_dir: Annotated[
        Path | None,
        Option(
            "none", "DIR", values.optional_path, "A running MPS daemon's pipes, to limit slices through it."
        ),
    ]
    mps_shm_dir: Annotated[
        Path | None,
        Option("none", "DIR", values.optional_path, "That daemon's shared memory, mounted on /dev/shm."),
    ]
    qrm_socket_dir: Annotated[
        Path | None,
        Option(
            "none",
            "DIR",
            values.optional_path,
            "Where the QRM caller looks, if not in the kubelet's plugins_registry.",
        ),
    ]
    qrm_enhancement_defaults: Annotated[
        Mapping[str, str], Option("", "PAIRS", values.pairs, "Values for enhancements that a pod leaves out.")
    ]
    qrm_debug_annotations: Annotated[
        tuple[str, ...], Option("", "KEYS", values.keys, "Annotations that mark a pod to be left alone.")
    ]
    qrm_kept_annotations: Annotated[
        tuple[str, ...], Option("", "KEYS", values.keys, "Further annotations to echo in QRM's replies.")
    ]
    qrm_kept_labels: Annotated[
        tuple[str, ...], Option("", "KEYS", values.keys, "Further labels to echo in them.")
    ]
    qrm_knobs: Annotated[
        Path | None, Option("none", "FILE", values.optional_path, "Katalyst's file of extra control knobs.")
    ]
    qrm_memory_migrate: Annotated[
        bool, _switch("false", "On cgroup v1, set cpuset.memory_migrate for unbound containers.")
    ]
    qrm_residual_grace: Annotated[
        float,
        Option(
            "5m",
            "TIME",
            values.duration(1, 86400),
            "How long a QRM grant outlasts a pod that nobody removed.",
        ),
    ]
    katalyst_state: Annotated[
        Path | None,
        Option(
            "/var/lib/katalyst/qrm_advisor/memory_plugin_state",
            "FILE",
            values.optional_path,
            "Katalyst's grants, to import if it is there.",
        ),
    ]
    skip_memory_state_corruption: Annotated[
        bool, _switch("false", "Import them despite a wrong checksum or policy name.")
    ]
    pod_labels: Annotated[
        Mapping[str, str],
        Option("", "KEYS", values.label_keys, "Pod labels to export on nearfit_pod_info."),
    ]
    dcgm_names: Annotated[bool, _switch("false", "Also export dcgm-exporter's DCGM_FI_* series.")]
    sample_interval: Annotated[
        float, Option("1s", "TIME", values.duration(0.01, 3600), "How often each GPU is read.")
    ]
    metrics_address: Annotated[
        Address, Option(":9480", "HOST:PORT", values.address, "Serves /metrics, /healthz and /readyz.")
    ]
    log_level: Annotated[str, _one_of("info", "debug", "warning", "error", help="The least level logged.")]
    log_format: Annotated[str, _one_of("text", "json", help="The form of each line logged.")]
    kubelet_dir: Annotated[Path, _directory("/var/lib/kubelet", "The kubelet's root directory.")]
    device_plugin_dir: Annotated[
        Path | None,
        Option(
            "none", "DIR", values.optional_path, "The kubelet's plugin sockets, if not in its root directory."
        ),
    ]
    state_dir: Annotated[
        Path, _directory("/var/lib/nearfit", "For the checkpoint, the GPUs' holds and the status socket.")
    ]
    cdi_dir: Annotated[Path, _directory("/var/run/cdi", "Where the container runtime reads CDI specs.")]
    toolkit_cdi: Annotated[
        str,
        _one_of("optional", "required", help="With required, NVIDIA's runtime alone delivers no GPU."),
    ]
    toolkit_cdi_dirs: Annotated[
        tuple[Path, ...],
        Option("/etc/cdi", "DIRS", values.paths, "Where else the NVIDIA toolkit's CDI spec may be."),
    ]
    runtime_socket: Annotated[
        Path | None,
        Option(
            "none", "FILE", values.optional_path, "The runtime's CRI socket, if it is not in a usual place."
        ),
    ]
    driver_dir: Annotated[
        Path | None,
        Option(
            "/home/kubernetes/bin/nvidia",
            "DIR",
            values.optional_path,
            "The driver's files on a host with no toolkit, as on GKE, to mount on /usr/local/nvidia.",
        ),
    ]
    driver_roots: Annotated[
        tuple[Path, ...],
        Option(
            "", "DIRS", values.paths, "Root directories in which to look for NVML if the loader has none."
        ),
    ]
    sys_root: Annotated[Path, _directory("/sys", "The host's sysfs.")]
    proc_root: Annotated[Path, _directory("/proc", "The host's procfs.")]
    cgroup_root: Annotated[Path, _directory("/sys/fs/cgroup", "The host's cgroups, writable.")]
    log_root: Annotated[Path, _directory("/var/log", "The host's logs, whose links name containers.")]

    @property
    def serves_devices(self) -> bool:
        return "device-plugin" in self.apis

    @property
    def host_root(self) -> Path:
        """The host's files, as a privileged process in the host's PID namespace sees them."""
        return self.proc_root / "1/root"

    @property
    def qrm_dir(self) -> Path:
        return self.qrm_socket_dir or self.kubelet_dir / "plugins_registry"

    @property
    def plugins_dir(self) -> Path:
        return self.device_plugin_dir or self.kubelet_dir / "device-plugins"


def options_of(kind: type) -> Mapping[str, Option]:
    return {name.replace("_", "-"): hint.__metadata__[0] for name, hint in kind.__annotations__.items()}


OPTIONS = options_of(Settings)


def variable(key: str) -> str:
    return "NEARFIT_" + key.upper().replace("-", "_")


def load_settings(
    flags: Mapping[str, str],
    environ: Mapping[str, str],
    config: str | None = None,
    defaults: Mapping[str, str] | None = None,
) -> Settings:
    return load(Settings, flags, environ, config, defaults)


def load(
    kind: type[_Settings],
    flags: Mapping[str, str],
    environ: Mapping[str, str],
    config: str | None = None,
    defaults: Mapping[str, str] | None = None,
) -> _Settings:
    """A flag wins over a variable, and a variable over the config file."""
    options = options_of(kind)
    config = config or environ.get(variable("config"))
    from_file = _read_file(Path(config), options, getattr(kind, "command", "node")) if config else {}
    parsed = {}
    for key, option in options.items():
        name = key.replace("-", "_")
        sources = [
            (f"--{key}", flags.get(key)),
            (variable(key), environ.get(variable(key)) or None),
            (f"{config}: {key}", from_file.get(key)),
            (key, (defaults or {}).get(name, option.default)),
        ]
        origin, text = next((origin, text) for origin, text in sources if text is not None)
        try:
            parsed[name] = option.parse(text)
        except NearfitError as error:
            raise NearfitError(f"{origin}: {error}") from None
    return kind(**parsed)


def _read_file(path: Path, options: Mapping[str, Option], command: str) -> dict[str, str]:
    from nearfit.config.file import read_config

    found = read_config(path)
    for key in found:
        if key not in options:
            meant = closest(key, options)
            fix = (
                f"Did you mean {meant}?"
                if meant
                else f"The keys are the flags of 'nearfit {command} --help'."
            )
            raise NearfitError(f"{path}: the key {quote(key)} is unknown. {fix}")
    return found
