"""Reads Katalyst's file of extra control knobs."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

import msgspec

from nearfit.config.reading import read_small
from nearfit.model.errors import NearfitError, quote
from nearfit.model.qrm import Knob, Level

# These are the fields of LinuxContainerResources that the kubelet can set from text. It fails a pod whose
# allocation names any other.
_OCI_PROPERTIES = (
    *("CpuPeriod", "CpuQuota", "CpuShares", "CpusetCpus"),
    *("MemoryLimitInBytes", "MemorySwapLimitInBytes", "OomScoreAdj"),
)
_FILE_NAME = re.compile(r"[a-z_]+(\.[A-Za-z0-9_]+)+")
LONGEST_VALUE = 256


class KnobInfo(msgspec.Struct):
    control_knob_value: str = ""
    cgroup_version_to_iface_name: dict[str, str] | None = None
    cgroup_subsys_name: str = ""
    oci_property_name: str = ""

    def knob(self, value: str | None = None) -> Knob:
        text = self.control_knob_value if value is None else value
        return Knob(
            text, self.cgroup_subsys_name, self.cgroup_version_to_iface_name or {}, self.oci_property_name
        )


class KnobRule(msgspec.Struct, forbid_unknown_fields=True):
    control_knob_info: KnobInfo
    pod_explicitly_annotation_key: str = ""
    qos_level_to_default_value: dict[Level, str] | None = None

    def knob(self, level: Level, annotations: Mapping[str, str]) -> Knob:
        value = annotations.get(self.pod_explicitly_annotation_key)
        if value is not None and (len(value) > LONGEST_VALUE or not value.isprintable()):
            raise NearfitError(
                f"annotation {self.pod_explicitly_annotation_key} is {quote(value)}. "
                f"Write one line of at most {LONGEST_VALUE} characters."
            )
        return self.control_knob_info.knob(
            (self.qos_level_to_default_value or {}).get(level) if value is None else value
        )


def is_safe(knob: Knob) -> bool:
    """Whether the knob's files are inside the cgroup's directory, and cannot move a process."""
    names_ok = all(
        _FILE_NAME.fullmatch(name) and not name.startswith("cgroup.") for name in knob.files.values() if name
    )
    return names_ok and re.fullmatch("[a-z_,]*", knob.controller) is not None


def read_knobs(path: Path | None) -> dict[str, KnobRule]:
    if path is None:
        return {}
    try:
        rules = msgspec.convert(
            json.loads(read_small(path, "--qrm-knobs"), object_pairs_hook=_without_repeats),
            dict[str, KnobRule],
        )
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise NearfitError(f"{path} is not a file of knobs: {error}. docs/qrm.md has an example.") from None
    for name, rule in rules.items():
        if fault := _fault(name, rule.control_knob_info.knob()):
            raise NearfitError(f"{path}: the knob {quote(name)} {fault}.")
    return rules


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    found: dict[str, object] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {quote(key)} is repeated")
        found[key] = value
    return found


def _fault(name: str, knob: Knob) -> str:
    if name == "memory":
        return "has the name of the NUMA set itself. Give it another"
    if knob.oci_property and knob.oci_property not in _OCI_PROPERTIES:
        return f"has an unknown oci_property_name. Write one of {', '.join(_OCI_PROPERTIES)}"
    if knob.files.keys() - {"v1", "v2"} or not is_safe(knob):
        return 'names no file of a controller. Write one such as {"v2": "memory.high"}'
    if not knob.oci_property and not (knob.controller and knob.files):
        return (
            "sets nothing. Give it cgroup_subsys_name and cgroup_version_to_iface_name, or oci_property_name"
        )
    return ""
