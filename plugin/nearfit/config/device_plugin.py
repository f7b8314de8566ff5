"""The settings of the device-plugin front end."""

from pathlib import Path
from typing import Annotated

from nearfit.config import values
from nearfit.config.host import GpuSettings, RuntimeSettings
from nearfit.config.options import Option, directory, one_of, settings_part


@settings_part
class DeliverySettings(GpuSettings, RuntimeSettings):
    """How GPUs reach containers."""

    device_list_strategy: Annotated[
        frozenset[str],
        Option(
            "envvar",
            "LIST",
            values.choices("envvar", "cdi-cri"),
            "How whole GPUs are passed to the runtime: envvar, cdi-cri or both.",
        ),
    ]
    cdi_dir: Annotated[Path, directory("/var/run/cdi", "Where the container runtime reads CDI specs.")]
    toolkit_cdi: Annotated[
        str,
        one_of(
            "optional", "required", help="Whether GPUs need a CDI spec even if NVIDIA's runtime is installed."
        ),
    ]
    toolkit_cdi_dirs: Annotated[
        tuple[Path, ...],
        Option(
            "/etc/cdi",
            "DIRS",
            values.paths,
            "Further directories to search for the NVIDIA toolkit's CDI spec.",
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
