"""Applies the health rules to each GPU's readings and Xids."""

from collections import defaultdict
from collections.abc import Mapping

from nearfit.config.host import HealthSettings
from nearfit.host.gpus import GpuSource, Xid
from nearfit.host.holds import Holds
from nearfit.model.health import Health, HealthSignals
from nearfit.model.machine import Machine
from nearfit.model.units import GpuUuid
from nearfit.model.xids import FELL_OFF_THE_BUS, NEEDS_RESET


class HealthChecker:
    def __init__(self, settings: HealthSettings, source: GpuSource, holds: Holds) -> None:
        self._source, self._holds = source, holds
        self._ignored = settings.ignored_xids
        self._health: dict[GpuUuid, Health] = defaultdict(lambda: Health(settings.quiet_period))
        self._xids: Mapping[Xid, int] = {}

    def resume(self, machine: Machine, now: float) -> None:
        for gpu in machine.gpus:
            self._health[gpu.uuid].resume(gpu.fault, gpu.incident, now)

    def incident(self, uuid: GpuUuid) -> str:
        return self._health[uuid].incident

    def faults(self, now: float) -> dict[GpuUuid, str]:
        readings, driver = self._source.readings, self._source.inventory.driver
        self._holds.refresh(driver)
        for uuid, reading in readings.items():
            if reading.lost:
                self._health[uuid].on_loss()
            elif not reading.fault:
                # Only a reset brings back a GPU that fell off the bus.
                if self._health[uuid].lost and self._holds.xids().get(uuid) == frozenset({FELL_OFF_THE_BUS}):
                    self._holds.end(uuid)
                value = reading.values.get
                signals = (
                    value("ecc_uncorrected_errors_total"),
                    value("remap_failed"),
                    value("recovery_action"),
                )
                self._health[uuid].on_reading(HealthSignals(*signals), reading.taken)
        seen, self._xids = self._xids, self._source.xids
        for xid, count in self._xids.items():
            if count == seen.get(xid) or xid.code in self._ignored:
                continue
            if xid.code in NEEDS_RESET:
                self._holds.add(xid.uuid, xid.code, driver)
            else:
                self._health[xid.uuid].on_xid(xid.code, now)
        held = self._holds.xids()
        for uuid in self._health.keys() | held.keys():
            self._health[uuid].held_for = held.get(uuid, frozenset())
        found = {uuid: fault for uuid, health in self._health.items() if (fault := health.fault)}
        return found | {uuid: reading.fault for uuid, reading in readings.items() if reading.fault}
