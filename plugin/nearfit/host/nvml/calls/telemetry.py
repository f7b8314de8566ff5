"""Reads a GPU's telemetry. A query that fails does not affect the others."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import pynvml

from nearfit.host.gpus import FAILED, IMPOSSIBLE, MOST_WATTS, UNSUPPORTED
from nearfit.host.nvml.calls import identity
from nearfit.host.nvml.calls.errors import Error, Handle, if_supported, reason
from nearfit.model.units import MIB

_SLOW_SECONDS = 10
_ANY = 2.0**63
_PROFILED = {
    "engine_active_ratio": (pynvml.NVML_GPM_METRIC_GRAPHICS_UTIL, 0.01),
    "tensor_active_ratio": (pynvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL, 0.01),
    "dram_active_ratio": (pynvml.NVML_GPM_METRIC_DRAM_BW_UTIL, 0.01),
    "pcie_tx_bytes_per_second": (pynvml.NVML_GPM_METRIC_PCIE_TX_PER_SEC, MIB),
    "pcie_rx_bytes_per_second": (pynvml.NVML_GPM_METRIC_PCIE_RX_PER_SEC, MIB),
}
_SHORTEST_PROFILE = 0.11


class _Query(NamedTuple):
    keys: Sequence[str]
    read: Callable[[Handle], Sequence[float]]
    most: float = _ANY
    slow: bool = False
    """Whether the value changes so seldom that it is read only every few seconds."""


def _memory(handle: Handle) -> tuple[int, int, int]:
    if not (sizes := identity.memory(handle)):
        raise Error(pynvml.NVML_ERROR_NOT_SUPPORTED)
    total, reserved, used = sizes
    return (used, reserved, max(0, total - reserved - used)) if used <= total else (-1, -1, -1)


def _rates(handle: Handle) -> tuple[float, float]:
    rates = pynvml.nvmlDeviceGetUtilizationRates(handle)
    return rates.gpu / 100, rates.memory / 100


def _temperature(handle: Handle) -> list[int]:
    sensor = pynvml.NVML_TEMPERATURE_GPU
    newer = if_supported(pynvml.nvmlDeviceGetTemperatureV, handle, sensor)
    return [pynvml.nvmlDeviceGetTemperature(handle, sensor) if newer is None else newer]


def _field(handle: Handle, id_: int) -> int:
    [found] = pynvml.nvmlDeviceGetFieldValues(handle, [id_])
    if found.nvmlReturn:
        # A driver that is older than the field may take it for a wrong argument.
        unknown = found.nvmlReturn == pynvml.NVML_ERROR_INVALID_ARGUMENT
        raise Error(pynvml.NVML_ERROR_NOT_SUPPORTED if unknown else found.nvmlReturn)
    return int(found.value.uiVal)


def _memory_temperature(handle: Handle) -> list[int]:
    # A GPU with no such sensor may also answer 0.
    if not (celsius := _field(handle, pynvml.NVML_FI_DEV_MEMORY_TEMP)):
        raise Error(pynvml.NVML_ERROR_NOT_SUPPORTED)
    return [celsius]


def _ecc(handle: Handle) -> list[int]:
    kinds = (pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED)
    return [pynvml.nvmlDeviceGetTotalEccErrors(handle, kind, pynvml.NVML_VOLATILE_ECC) for kind in kinds]


def _licensed(handle: Handle) -> list[bool]:
    found = pynvml.nvmlDeviceGetGridLicensableFeatures(handle)
    return [any(f.featureState for f in found.gridLicensableFeatures[: found.licensableFeaturesCount])]


_QUERIES = {
    "memory": _Query(("memory_used_bytes", "memory_reserved_bytes", "memory_free_bytes"), _memory),
    "utilization": _Query(("utilization_ratio", "memory_utilization_ratio"), _rates, 1),
    "encoder": _Query(
        ("encoder_utilization_ratio",), lambda h: [pynvml.nvmlDeviceGetEncoderUtilization(h)[0] / 100], 1
    ),
    "decoder": _Query(
        ("decoder_utilization_ratio",), lambda h: [pynvml.nvmlDeviceGetDecoderUtilization(h)[0] / 100], 1
    ),
    "power": _Query(("power_watts",), lambda h: [pynvml.nvmlDeviceGetPowerUsage(h) / 1000], MOST_WATTS),
    "energy": _Query(
        ("energy_joules_total",), lambda h: [pynvml.nvmlDeviceGetTotalEnergyConsumption(h) / 1000], 1e15
    ),
    "temperature": _Query(("temperature_celsius",), _temperature, 200),
    "clocks": _Query(
        ("sm_clock_hertz", "memory_clock_hertz"),
        lambda h: [
            pynvml.nvmlDeviceGetClockInfo(h, c) * 10**6 for c in (pynvml.NVML_CLOCK_SM, pynvml.NVML_CLOCK_MEM)
        ],
        1e11,
    ),
    "ecc": _Query(("ecc_corrected_errors_total", "ecc_uncorrected_errors_total"), _ecc, slow=True),
    "recovery": _Query(
        ("recovery_action",),
        lambda h: [_field(h, pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION)],
        100,
        slow=True,
    ),
    "memory_temperature": _Query(("memory_temperature_celsius",), _memory_temperature, 200, slow=True),
    "power_limit": _Query(
        ("power_limit_watts",),
        lambda h: [pynvml.nvmlDeviceGetEnforcedPowerLimit(h) / 1000],
        MOST_WATTS,
        slow=True,
    ),
    "pcie_replays": _Query(
        ("pcie_replays_total",), lambda h: [pynvml.nvmlDeviceGetPcieReplayCounter(h)], slow=True
    ),
    "remapped_rows": _Query(
        ("remapped_corrected_rows_total", "remapped_uncorrected_rows_total", "remap_pending", "remap_failed"),
        pynvml.nvmlDeviceGetRemappedRows,
        slow=True,
    ),
}


class Telemetry:
    def __init__(self, handle: Handle, interval: float, *, profiling: bool) -> None:
        self._handle = handle
        self._queries = dict(_QUERIES)
        if profiling:
            self._queries["profiling"] = _Query(tuple(_PROFILED), _Profiler().read)
            self._queries["licence"] = _Query(("vgpu_licensed",), _licensed, slow=True)
        self._slow_period = min(_SLOW_SECONDS, 10 * interval)
        self._slow_due = 0.0
        self._last_error = Error(pynvml.NVML_ERROR_UNKNOWN)
        self._values: dict[str, float] = {}
        self._failures: dict[str, str] = {}

    def read(self) -> tuple[dict[str, float], dict[str, str]]:
        """Returns the values and the failures.

        It raises an error if the GPU is lost, or reports neither memory nor utilization.
        """
        everything = time.monotonic() >= self._slow_due
        for name, query in self._queries.items():
            if everything or not (query.slow or self._failures.get(name) == UNSUPPORTED):
                self._ask(name, query)
        if everything:
            self._slow_due = time.monotonic() + self._slow_period
        core = {self._failures.get("memory"), self._failures.get("utilization")}
        if FAILED in core and core <= {FAILED, UNSUPPORTED}:
            raise self._last_error
        return dict(self._values), dict(self._failures)

    def _ask(self, name: str, query: _Query) -> None:
        self._failures.pop(name, None)
        for key in query.keys:
            self._values.pop(key, None)
        try:
            found = query.read(self._handle)
        except Error as error:
            self._failures[name] = reason(error)
            if error.value == pynvml.NVML_ERROR_NO_PERMISSION:
                self._failures[name] = UNSUPPORTED
            elif self._failures[name] == FAILED:
                self._last_error = error
            return
        for key, value in zip(query.keys, found, strict=False):
            if 0 <= value <= query.most:
                self._values[key] = float(value)
            else:
                self._failures[name] = IMPOSSIBLE


class _Profiler:
    """Reads the profiling counters, which NVML computes from two samples that are over 100 ms apart."""

    def __init__(self) -> None:
        self._samples: list[object] = []
        self._taken: float | None = None
        self._last: list[float] = []

    def read(self, handle: Handle) -> list[float]:
        if not self._samples:
            if not pynvml.nvmlGpmQueryDeviceSupport(handle).isSupportedDevice:
                raise Error(pynvml.NVML_ERROR_NOT_SUPPORTED)
            self._samples = [pynvml.nvmlGpmSampleAlloc(), pynvml.nvmlGpmSampleAlloc()]
        before = self._taken
        if before is None or time.monotonic() - before >= _SHORTEST_PROFILE:
            self._samples.reverse()
            self._taken, self._last = None, []
            pynvml.nvmlGpmSampleGet(handle, self._samples[1])
            self._taken = time.monotonic()
            if before is not None:
                self._last = self._difference()
        return self._last

    def _difference(self) -> list[float]:
        request = pynvml.c_nvmlGpmMetricsGet_t()
        request.version, request.numMetrics = pynvml.NVML_GPM_METRICS_GET_VERSION, len(_PROFILED)
        request.sample1, request.sample2 = self._samples
        metrics = list(zip(request.metrics, _PROFILED.values(), strict=False))
        for metric, (id_, _) in metrics:
            metric.metricId = id_
        pynvml.nvmlGpmMetricsGet(request)
        return [-1 if metric.nvmlReturn else metric.value * scale for metric, (_, scale) in metrics]
