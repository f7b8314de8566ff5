"""The input that all the checks share, and the findings that they return."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from nearfit.config.node import NodeSettings
from nearfit.host.container_runtime import Runtime
from nearfit.host.gpus import DeviceInventory
from nearfit.model.machine import Machine
from nearfit.node.delivery import Delivery

_USUAL_FIX = "Run as root, with the host's directories."


class Result(StrEnum):
    OK = "ok"
    SKIPPED = "skipped"
    WARNING = "warning"
    FAULT = "fault"


class Finding(NamedTuple):
    result: Result
    message: str
    fix: str = ""


def ok(message: str) -> Finding:
    return Finding(Result.OK, message)


def skipped(message: str) -> Finding:
    return Finding(Result.SKIPPED, message)


def warning(message: str, fix: str) -> Finding:
    return Finding(Result.WARNING, message, fix)


def fault(message: str, fix: str) -> Finding:
    return Finding(Result.FAULT, message, fix)


def from_text(result: Result, text: str) -> Finding:
    """Splits an error message into its cause and its fix, which is the last sentence."""
    cause, stop, fix = text.rpartition(". ")
    return Finding(result, f"{cause}.", fix) if stop else Finding(result, text, _USUAL_FIX)


@dataclass(frozen=True, slots=True)
class Node:
    settings: NodeSettings
    inventory: DeviceInventory
    machine: Machine
    delivery: Delivery
    exporter_only: bool

    @property
    def runtime(self) -> Runtime | str:
        """The container runtime, or the reason why it could not be queried."""
        return self.delivery.survey.runtime
