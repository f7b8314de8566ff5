"""The versions of Kubernetes whose kubelet the device plugin supports."""

import re

OLDEST_MINOR, NEWEST_MINOR = 31, 37
SUPPORTED_KUBERNETES = f"1.{OLDEST_MINOR} to 1.{NEWEST_MINOR}"


def minor_of(version: str) -> int | None:
    """34 for "v1.34.3-gke.100". None if it is not a version of Kubernetes 1."""
    match = re.match(r"v?1\.([0-9]{1,4})\b", version)
    return int(match[1]) if match else None
