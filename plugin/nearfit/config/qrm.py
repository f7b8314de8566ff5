"""The settings of the QRM front end."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from nearfit.config import values
from nearfit.config.host import HostSettings
from nearfit.config.options import Option, switch


@dataclass(frozen=True)
class QrmSettings(HostSettings):
    """These settings are named after Katalyst's flags."""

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
        bool, switch("false", "On cgroup v1, set cpuset.memory_migrate for unbound containers.")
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
        bool, switch("false", "Import them despite a wrong checksum or policy name.")
    ]

    @property
    def qrm_dir(self) -> Path:
        return self.qrm_socket_dir or self.kubelet_dir / "plugins_registry"
