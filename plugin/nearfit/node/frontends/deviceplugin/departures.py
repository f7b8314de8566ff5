"""Lets device IDs leave a list slowly, so that the kubelet does not crash.

After `Allocate` has returned, kubelet 1.34 looks its IDs up in the latest list, and panics if one has gone.
An ID that leaves is therefore first listed as unhealthy, which keeps it out of any new call.
"""

from collections.abc import Mapping

from nearfit.node.frontends.deviceplugin.device_lists import Item

# This is twice as long as we can take to answer `GetPreferredAllocation` and `Allocate`.
LINGER_SECONDS = 5
STEP_SECONDS = 1


class Departures:
    """Follows one stream. A new stream needs no memory, because the old one's calls ended with it."""

    def __init__(self) -> None:
        self._shown: Mapping[str, Item] = {}
        self._elapsed = 0.0
        self._due: dict[str, float] = {}

    @property
    def are_pending(self) -> bool:
        return bool(self._due)

    def show(self, items: Mapping[str, Item], waited: float) -> Mapping[str, Item]:
        """Returns the list to send. `waited` is the time since the last call."""
        # A longer wait means that this process was frozen, and may have left a call unanswered.
        self._elapsed += min(waited, STEP_SECONDS)
        fresh = self._elapsed + LINGER_SECONDS
        due = ((id_, self._due.get(id_, fresh)) for id_ in self._shown if id_ not in items)
        self._due = {id_: at for id_, at in due if at > self._elapsed}
        self._shown = {**items, **{id_: Item(False, self._shown[id_].numa) for id_ in self._due}}
        return self._shown
