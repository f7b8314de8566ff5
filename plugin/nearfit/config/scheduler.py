"""The settings of `nearfit scheduler`."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from nearfit.config import values
from nearfit.config.node import OPTIONS as NODE_OPTIONS
from nearfit.config.options import Option, options_of
from nearfit.config.values import Address
from nearfit.model.errors import NearfitError, quote
from nearfit.model.policies import POLICIES


def _file(help: str) -> Option:
    return Option("none", "FILE", values.optional_path, help)


def _name(text: str) -> str:
    if not re.fullmatch("[a-z0-9]([-.a-z0-9]{0,61}[a-z0-9])?", text.strip()):
        raise NearfitError(
            f"{quote(text)} is not a name. Use up to 63 small letters, digits, dots and dashes."
        )
    return text.strip()


def _names(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(_name, text.strip(" ,").split(","))))


def _optional_address(text: str) -> Address | None:
    return None if text.strip().lower() in ("", "none") else values.address(text)


@dataclass(frozen=True, slots=True)
class SchedulerSettings:
    command = "scheduler"

    listen: Annotated[
        Address,
        Option(
            "127.0.0.1:9481",
            "HOST:PORT",
            values.address,
            "The extender's address. Any but loopback needs the three TLS files.",
        ),
    ]
    scheduler_name: Annotated[
        tuple[str, ...], Option("nearfit", "NAME,...", _names, "The schedulerNames of that kube-scheduler.")
    ]
    policy: Annotated[
        str,
        Option(next(iter(POLICIES)), "|".join(POLICIES), values.choice(*POLICIES), "How nodes are scored."),
    ]
    preemption: Annotated[
        bool,
        Option("true", "[true|false]", values.switch, "Evict pods of lower priority so that a pod fits."),
    ]
    protect_new_pods: Annotated[
        float,
        Option("0", "TIME", values.duration(0, 86400), "How long after its start a pod cannot be preempted."),
    ]
    queue_order: Annotated[
        str,
        Option(
            "fair",
            "fair|fifo",
            values.choice("fair", "fifo"),
            "Order the queue by priority, namespace's share and age, or by age alone.",
        ),
    ]
    keep_room_after: Annotated[
        float,
        Option(
            "30s",
            "TIME",
            values.duration(0, 30 * 86400),
            "How long smaller workloads may overtake a waiting one before it gets a reservation.",
        ),
    ]
    gang_timeout: Annotated[
        float,
        Option(
            "30s",
            "TIME",
            values.duration(5, 120),
            "How long an unbound gang keeps its reservations, unless its PodGroup sets a timeout.",
        ),
    ]
    role: Annotated[
        str,
        Option(
            "all",
            "all|planner",
            values.choice("all", "planner"),
            "A planner only works out placements for the dispatcher.",
        ),
    ]
    partition_nodes: Annotated[
        bool, Option("false", "[true|false]", values.switch, "As a planner, try a share of the nodes first.")
    ]
    lease_namespace: Annotated[
        str, Option("kube-system", "NAME", _name, "The namespace of the scheduler's Leases.")
    ]
    probe_address: Annotated[
        Address | None,
        Option(
            "none",
            "HOST:PORT",
            _optional_address,
            "Also serves /metrics, /healthz and /readyz, and nothing else.",
        ),
    ]
    tls_cert: Annotated[Path | None, _file("The extender's certificate.")]
    tls_key: Annotated[Path | None, _file("The certificate's private key.")]
    tls_client_ca: Annotated[
        Path | None, _file("The authority that must have signed each caller's certificate.")
    ]
    log_level: Annotated[str, NODE_OPTIONS["log-level"]]
    log_format: Annotated[str, NODE_OPTIONS["log-format"]]


OPTIONS = options_of(SchedulerSettings)
