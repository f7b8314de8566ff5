"""The settings of `nearfit node`. Each of its parts takes only the class that it needs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

from nearfit.config import values
from nearfit.config.device_plugin import DeliverySettings
from nearfit.config.exporter import ExporterSettings
from nearfit.config.host import HostSettings
from nearfit.config.limits import LimitSettings
from nearfit.config.options import Option, load, options_of, settings_part, switch
from nearfit.config.qrm import QrmSettings
from nearfit.config.standby import StandbySettings


@settings_part
class ManagerSettings(HostSettings):
    """The settings of the resource manager."""

    reboot_grace: Annotated[
        float,
        Option(
            "5m",
            "TIME",
            values.duration(0, 86400),
            "How long allocations are kept for their pods after a reboot.",
        ),
    ]


@settings_part
class ControllerSettings:
    """What the node writes to the API server."""

    placement_timeout: Annotated[
        float | None,
        Option(
            "none",
            "TIME",
            values.optional_duration(1, 604800),
            "Evict a pod that waits longer than this for its allocation.",
        ),
    ]
    node_labels: Annotated[bool, switch("true", "Label the node with its GPUs' model, memory and count.")]
    publish_books: Annotated[
        bool, switch("true", "Publish the GPUs and their allocations on the Node object, for the scheduler.")
    ]
    node_status: Annotated[
        bool,
        switch("true", "Set the node's GPU health condition, and lower its allocatable counts at once."),
    ]


@dataclass(frozen=True)
class NodeSettings(
    ManagerSettings,
    ControllerSettings,
    DeliverySettings,
    LimitSettings,
    QrmSettings,
    ExporterSettings,
    StandbySettings,
):
    """All the settings. One config file serves the node, the exporter and the commands that inspect them."""

    apis: Annotated[
        frozenset[str],
        Option(
            "device-plugin",
            "LIST",
            values.choices("device-plugin", "qrm"),
            "The APIs to serve: device-plugin, qrm or both.",
        ),
    ]

    @property
    def serves_devices(self) -> bool:
        return "device-plugin" in self.apis


_HELP_ORDER = """
    apis whole-gpus device-list-strategy gpu-backend simulated-gpus unified-gpu-memory reserved-memory
    api-server reboot-grace placement-timeout node-labels publish-books node-status ignored-xids
    quiet-period driver-limits overrun-grace evict-overruns mps-pipe-dir mps-shm-dir qrm-socket-dir
    qrm-enhancement-defaults qrm-debug-annotations qrm-kept-annotations qrm-kept-labels qrm-knobs
    qrm-memory-migrate qrm-residual-grace katalyst-state skip-memory-state-corruption pod-labels
    dcgm-names standby daemon-set sample-interval metrics-address log-level log-format kubelet-dir
    device-plugin-dir state-dir cdi-dir toolkit-cdi toolkit-cdi-dirs runtime-socket driver-dir
    driver-roots sys-root proc-root cgroup-root log-root
"""
OPTIONS = dict(sorted(options_of(NodeSettings).items(), key=lambda item: _HELP_ORDER.split().index(item[0])))


def load_settings(
    flags: Mapping[str, str],
    environ: Mapping[str, str],
    config: str | None = None,
    defaults: Mapping[str, str] | None = None,
) -> NodeSettings:
    return load(NodeSettings, flags, environ, config, defaults)
