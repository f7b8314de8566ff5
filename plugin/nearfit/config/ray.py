"""The settings of `nearfit ray-exporter`."""

from dataclasses import dataclass
from typing import Annotated

from nearfit.config import values
from nearfit.config.node import OPTIONS as NODE_OPTIONS
from nearfit.config.options import SWITCH, Option, options_of
from nearfit.config.values import Address


@dataclass(frozen=True, slots=True)
class RaySettings:
    command = "ray-exporter"

    metrics_address: Annotated[
        Address, Option(":9482", "HOST:PORT", values.address, NODE_OPTIONS["metrics-address"].help)
    ]
    kuberay_metrics: Annotated[
        bool,
        Option(
            "true", SWITCH, values.switch, "Export KubeRay's nine metrics. Turn it off if the operator does."
        ),
    ]
    log_level: Annotated[str, NODE_OPTIONS["log-level"]]
    log_format: Annotated[str, NODE_OPTIONS["log-format"]]


OPTIONS = options_of(RaySettings)
