"""The settings of the QRM front end."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from nearfit.config import values
from nearfit.config.host import HostSettings
from nearfit.config.options import Option, settings_part, switch


@settings_part
class QrmSettings(HostSettings):
    """These settings are named after Katalyst's flags."""

    qrm_socket_dir: Annotated[
        Path | None,
        Option(
            "none",
            "DIR",
            values.optional_path,
            "Where the QRM caller looks for plugins, if not in the kubelet's plugins_registry.",
        ),
    ]
    qrm_enhancement_defaults: Annotated[
        Mapping[str, str],
        Option("", "PAIRS", values.pairs, "Default values for the QRM enhancements that a pod leaves out."),
    ]
    qrm_debug_annotations: Annotated[
        tuple[str, ...], Option("", "KEYS", values.keys, "Annotations that tell QRM to leave a pod alone.")
    ]
    qrm_kept_annotations: Annotated[
        tuple[str, ...], Option("", "KEYS", values.keys, "Further annotations to echo in QRM replies.")
    ]
    qrm_kept_labels: Annotated[
        tuple[str, ...], Option("", "KEYS", values.keys, "Further labels to echo in QRM replies.")
    ]
    qrm_knobs: Annotated[
        Path | None, Option("none", "FILE", values.optional_path, "Katalyst's file of extra control knobs.")
    ]
    qrm_memory_migrate: Annotated[
        bool, switch("false", "On cgroup v1, set cpuset.memory_migrate for containers without NUMA binding.")
    ]
    qrm_residual_grace: Annotated[
        float,
        Option(
            "5m",
            "TIME",
            values.duration(1, 86400),
            "How long to keep the QRM allocation of a pod that has gone, if the caller never removed it.",
        ),
    ]
    katalyst_state: Annotated[
        Path | None,
        Option(
            "/var/lib/katalyst/qrm_advisor/memory_plugin_state",
            "FILE",
            values.optional_path,
            "Katalyst's state file, whose allocations nearfit imports if the file exists.",
        ),
    ]
    skip_memory_state_corruption: Annotated[
        bool, switch("false", "Import Katalyst's state even if its checksum or policy name is wrong.")
    ]

    @property
    def qrm_dir(self) -> Path:
        return self.qrm_socket_dir or self.kubelet_dir / "plugins_registry"
