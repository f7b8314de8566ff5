"""The settings of the enforcers that limit GPU use."""

from pathlib import Path
from typing import Annotated

from nearfit.config import values
from nearfit.config.host import HostSettings
from nearfit.config.options import Option, settings_part, switch


@settings_part
class LimitSettings(HostSettings):
    """The settings of the driver's cap, the watchdog and MPS."""

    driver_limits: Annotated[
        bool, switch("true", "Cap each slice's memory in the driver, if the driver supports that.")
    ]
    overrun_grace: Annotated[
        float,
        Option(
            "30s",
            "TIME",
            values.duration(0, 86400),
            "How long a container may exceed its GPU memory before that counts as an overrun.",
        ),
    ]
    evict_overruns: Annotated[
        bool, switch("false", "Evict a pod that exceeds its GPU memory for longer than --overrun-grace.")
    ]
    mps_pipe_dir: Annotated[
        Path | None,
        Option(
            "none",
            "DIR",
            values.optional_path,
            "The pipe directory of a running MPS daemon, which then limits slices.",
        ),
    ]
    mps_shm_dir: Annotated[
        Path | None,
        Option(
            "none",
            "DIR",
            values.optional_path,
            "The MPS daemon's shared memory, which containers get at /dev/shm.",
        ),
    ]
