"""The settings of an instance that starts while another still serves the node."""

import re
from typing import Annotated, NamedTuple

from nearfit.config.options import Option, settings_part, switch
from nearfit.model.errors import NearfitError, quote

_NAMESPACED_NAME = re.compile(r"([-a-z0-9]{1,63})/([-.a-z0-9]{1,253})")


class NamespacedName(NamedTuple):
    namespace: str
    name: str


def _optional_name(text: str) -> NamespacedName | None:
    if text.strip().lower() == "none":
        return None
    if not (found := _NAMESPACED_NAME.fullmatch(text.strip())):
        raise NearfitError(f"{quote(text)} does not name a DaemonSet. Write NAMESPACE/NAME, or none.")
    return NamespacedName(*found.groups())


@settings_part
class StandbySettings:
    standby: Annotated[
        bool,
        switch("false", "While another instance serves the node, report ready once able to take over."),
    ]
    daemon_set: Annotated[
        NamespacedName | None,
        Option(
            "none",
            "NAMESPACE/NAME",
            _optional_name,
            "On standby, report ready only while this DaemonSet has few enough unready nodes.",
        ),
    ]
