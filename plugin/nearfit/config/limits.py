"""The settings of the enforcers that limit GPU use."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from nearfit.config import values
from nearfit.config.host import HostSettings
from nearfit.config.options import Option, switch


@dataclass(frozen=True)
class LimitSettings(HostSettings):
    """The settings of the driver's cap, the watchdog and MPS."""

    driver_limits: Annotated[bool, switch("true", "Cap each slice's memory in the driver, where it can.")]
    overrun_grace: Annotated[
        float,
        Option("30s", "TIME", values.duration(0, 86400), "How long a container may be over its GPU memory."),
    ]
    evict_overruns: Annotated[bool, switch("false", "Evict a pod that is over its GPU memory for longer.")]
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
