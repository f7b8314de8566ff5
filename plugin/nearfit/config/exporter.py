"""The settings of the exporter, whether it runs alone or inside `nearfit node`."""

from collections.abc import Mapping
from typing import Annotated

from nearfit.config import values
from nearfit.config.host import GpuSettings
from nearfit.config.options import Option, one_of, settings_part, switch
from nearfit.config.values import Address


@settings_part
class ExporterSettings(GpuSettings):
    """These settings say what is exported, where it is served and how the process logs."""

    api_server: Annotated[
        str,
        one_of("auto", "none", help="With none, pods' annotations and labels are not read."),
    ]
    pod_labels: Annotated[
        Mapping[str, str],
        Option("", "KEYS", values.label_keys, "Pod labels to export on nearfit_pod_info."),
    ]
    dcgm_names: Annotated[bool, switch("false", "Also export dcgm-exporter's DCGM_FI_* series.")]
    metrics_address: Annotated[
        Address, Option(":9480", "HOST:PORT", values.address, "Serves /metrics, /healthz and /readyz.")
    ]
    log_level: Annotated[str, one_of("info", "debug", "warning", "error", help="The least level logged.")]
    log_format: Annotated[str, one_of("text", "json", help="The form of each line logged.")]
