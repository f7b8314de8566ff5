"""Exports the GPUs' readings under dcgm-exporter's names, units and labels."""

from collections.abc import Iterator

from prometheus_client import Metric

from nearfit.exporter.snapshot import GpuSnapshot, Snapshot
from nearfit.exporter.xid_names import xid_name
from nearfit.model.units import MIB
from nearfit.runtime.metrics import Labels, family, labels

# Each name after DCGM_FI_ maps to our reading, the factor that converts it to DCGM's unit, and the help.
SERIES = {
    "DEV_SM_CLOCK": ("sm_clock_hertz", 1e-6, "The multiprocessors' clock, in MHz."),
    "DEV_MEM_CLOCK": ("memory_clock_hertz", 1e-6, "The memory's clock, in MHz."),
    "DEV_GPU_TEMP": ("temperature_celsius", 1, "The GPU's temperature, in degrees Celsius."),
    "DEV_MEMORY_TEMP": ("memory_temperature_celsius", 1, "The memory's temperature, in degrees Celsius."),
    "DEV_POWER_USAGE": ("power_watts", 1, "The power that the GPU draws, in W."),
    "DEV_TOTAL_ENERGY_CONSUMPTION": (
        "energy_joules_total",
        1000,
        "Energy since the driver was loaded, in mJ.",
    ),
    "DEV_GPU_UTIL": ("utilization_ratio", 100, "Percent of time in which any kernel ran."),
    "DEV_MEM_COPY_UTIL": ("memory_utilization_ratio", 100, "Percent of time in which memory was accessed."),
    "DEV_ENC_UTIL": ("encoder_utilization_ratio", 100, "How busy the video encoder is, in percent."),
    "DEV_DEC_UTIL": ("decoder_utilization_ratio", 100, "How busy the video decoder is, in percent."),
    "DEV_FB_USED": ("memory_used_bytes", 1 / MIB, "Memory in use, in MiB."),
    "DEV_FB_FREE": ("memory_free_bytes", 1 / MIB, "Memory that is neither used nor reserved, in MiB."),
    "DEV_FB_RESERVED": ("memory_reserved_bytes", 1 / MIB, "Memory that the driver keeps, in MiB."),
    "DEV_XID_ERRORS": ("last_xid", 1, "The code of the latest Xid event, or 0."),
    "DEV_PCIE_REPLAY_COUNTER": ("pcie_replays_total", 1, "PCIe packets sent again."),
    "DEV_CORRECTABLE_REMAPPED_ROWS": (
        "remapped_corrected_rows_total",
        1,
        "Rows replaced after corrected errors.",
    ),
    "DEV_UNCORRECTABLE_REMAPPED_ROWS": (
        "remapped_uncorrected_rows_total",
        1,
        "Rows replaced after uncorrected errors.",
    ),
    "DEV_ROW_REMAP_FAILURE": ("remap_failed", 1, "1 if a row could not be replaced."),
    "DEV_VGPU_LICENSE_STATUS": ("vgpu_licensed", 1, "1 if a vGPU feature is licensed."),
    "PROF_GR_ENGINE_ACTIVE": ("engine_active_ratio", 1, "The share of time in which the engine was active."),
    "PROF_PIPE_TENSOR_ACTIVE": ("tensor_active_ratio", 1, "The share of time spent on tensor operations."),
    "PROF_DRAM_ACTIVE": ("dram_active_ratio", 1, "The share of the memory's bandwidth in use."),
    "PROF_PCIE_TX_BYTES": ("pcie_tx_bytes_per_second", 1, "Bytes sent over PCIe each second."),
    "PROF_PCIE_RX_BYTES": ("pcie_rx_bytes_per_second", 1, "Bytes received over PCIe each second."),
}


def collect(snapshot: Snapshot, hostname: str) -> Iterator[Metric]:
    gpus = [
        (_labels(found, snapshot.driver, hostname), found.values | {"last_xid": [0, *found.xids][-1]})
        for found in snapshot.gpus
    ]
    for name, (reading, scale, help) in SERIES.items():
        samples = [(key, round(values[reading] * scale, 6)) for key, values in gpus if reading in values]
        if reading == "last_xid":
            samples = [(key | _xid_labels(int(code)), code) for key, code in samples]
        yield from family(f"DCGM_FI_{name}", help, samples, is_counter=reading.endswith("_total"))


def _xid_labels(code: int) -> Labels:
    return labels(err_code=code, err_msg=xid_name(code))


def _labels(found: GpuSnapshot, driver: str, hostname: str) -> Labels:
    gpu = found.gpu
    pairs = {
        "gpu": gpu.index,
        "UUID": gpu.uuid,
        "pci_bus_id": found.bus_id,
        "device": f"nvidia{gpu.index if gpu.minor is None else gpu.minor}",
        "modelName": gpu.name,
        # Releases of dcgm-exporter differ in how they spell this label.
        "Hostname": hostname,
        "hostname": hostname,
        "DCGM_FI_DRIVER_VERSION": driver,
    }
    # The values describe the whole GPU, so they name a pod only while no other pod has an allocation on it.
    owners = [container for container in found.containers if container.is_allocated]
    if len({(container.ref.namespace, container.ref.pod) for container in owners}) == 1:
        ref = max(owners, key=lambda container: bool(container.processes)).ref
        pairs |= {"namespace": ref.namespace, "pod": ref.pod, "container": ref.container}
    return labels(**pairs)
