"""What each Xid calls for, by the immediate action in NVIDIA's catalog (docs.nvidia.com/deploy/xid-errors).

An Xid in neither set costs a quiet period. For those, the catalog has no action, or one that depends on
details which NVML's event does not carry.
"""

from collections.abc import Iterable

from nearfit.model.units import join_ids, parse_id_list

FELL_OFF_THE_BUS = 79

_NO_ACTION = parse_id_list("14,37-38,43-44,63,66-67,92-93,106-108,121,137,141,152-153,157,160-161")
_RESTART_APPLICATION = parse_id_list(
    "8,11,13,25,31-32,39-41,60,68-72,75-77,80,82-86,88-89,94,96-105,126-135,139"
)
# The driver also raises it when a process is killed. After a real error, that error's own Xid decides.
_CLEANUP = 45
_RESET_GPU = parse_id_list("46,62,64,95,109-110,119-120,136,140,143,155-156,158")
_RESTART_MACHINE = frozenset({FELL_OFF_THE_BUS, 151})

HARMLESS = _NO_ACTION | _RESTART_APPLICATION | {_CLEANUP}
"""The GPU's other users are not affected."""
NEEDS_RESET = _RESET_GPU | _RESTART_MACHINE


def describe_hold(codes: Iterable[int]) -> str:
    return (
        f"it raised Xid {join_ids(codes)}, and needs a reboot, a driver reload, "
        "or a reset followed by 'nearfit clear-hold'"
    )
