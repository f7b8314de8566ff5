"""The settings for the host's directories, its container runtime and its GPUs."""

from pathlib import Path
from typing import Annotated

from nearfit.config import values
from nearfit.config.options import Option, directory, one_of, settings_part
from nearfit.config.values import GpuSelection, Reserve
from nearfit.model.quantities import parse_size


@settings_part
class HostSettings:
    """The host's directories."""

    kubelet_dir: Annotated[Path, directory("/var/lib/kubelet", "The kubelet's root directory.")]
    device_plugin_dir: Annotated[
        Path | None,
        Option(
            "none",
            "DIR",
            values.optional_path,
            "The directory of the kubelet's plugin sockets, if it is not under --kubelet-dir.",
        ),
    ]
    state_dir: Annotated[
        Path,
        directory(
            "/var/lib/nearfit", "The directory for the checkpoint, the GPUs' holds and the status socket."
        ),
    ]
    sys_root: Annotated[Path, directory("/sys", "The host's sysfs.")]
    proc_root: Annotated[Path, directory("/proc", "The host's procfs.")]
    cgroup_root: Annotated[Path, directory("/sys/fs/cgroup", "The host's cgroups, which must be writable.")]
    log_root: Annotated[
        Path, directory("/var/log", "The host's log directory, whose links give containers' names.")
    ]

    @property
    def host_root(self) -> Path:
        """The host's files, as a privileged process in the host's PID namespace sees them."""
        return self.proc_root / "1/root"

    @property
    def plugins_dir(self) -> Path:
        return self.device_plugin_dir or self.kubelet_dir / "device-plugins"


@settings_part
class RuntimeSettings(HostSettings):
    """How to reach the container runtime."""

    runtime_socket: Annotated[
        Path | None,
        Option(
            "none", "FILE", values.optional_path, "The runtime's CRI socket, if it is not in a usual place."
        ),
    ]


@settings_part
class HealthSettings(HostSettings):
    """When a GPU counts as unhealthy."""

    ignored_xids: Annotated[
        frozenset[int],
        Option(
            "catalog,109",
            "LIST",
            values.xids,
            "Xids that leave a GPU healthy: none, all, or a list, "
            "in which catalog stands for the harmless ones.",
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


@settings_part
class GpuSettings(HealthSettings):
    """The inventory of GPUs and NUMA nodes."""

    whole_gpus: Annotated[
        GpuSelection,
        Option(
            "auto",
            "LIST",
            values.gpu_selection,
            "With auto, an idle GPU is given whole or sliced, as pods ask. Otherwise, the GPUs to advertise "
            "as nvidia.com/gpu instead of in slices: none, all, or indexes or UUIDs.",
        ),
    ]
    gpu_backend: Annotated[str, one_of("nvml", "simulated", "none", help="Where GPUs come from.")]
    simulated_gpus: Annotated[
        tuple[int, ...],
        Option(
            "80Gi,80Gi,80Gi,80Gi",
            "SIZES",
            values.sizes,
            "The size of each GPU under --gpu-backend=simulated.",
        ),
    ]
    unified_gpu_memory: Annotated[
        int,
        Option(
            "0",
            "SIZE",
            parse_size,
            "How much host memory to slice for each GPU that has no memory of its own. "
            "At 0, such a GPU is advertised whole.",
        ),
    ]
    reserved_memory: Annotated[
        Reserve,
        Option(
            "1Gi", "SIZES", values.reserve, "Host memory to reserve on each NUMA node: 2Gi, or 0=4Gi,1=2Gi."
        ),
    ]
    sample_interval: Annotated[
        float, Option("1s", "TIME", values.duration(0.01, 3600), "How often each GPU is read.")
    ]
    driver_roots: Annotated[
        tuple[Path, ...],
        Option(
            "",
            "DIRS",
            values.paths,
            "Root directories in which to look for NVML if the dynamic loader does not find it.",
        ),
    ]
