"""The bind marker, an annotation in each member's Binding that names the gang's last pods and their nodes.

Its form is `END-OF-UID=NODE,...`. While one of those pods is unbound, any process can tell that the gang's
binding was interrupted, and how to finish it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from nearfit.model import names
from nearfit.model.units import PodUid
from nearfit.scheduler.framework.pods import GangName, Pod
from nearfit.scheduler.queue.effects import Bind

_MOST = 64


def _short(pod: Pod) -> str:
    return pod.uid[-12:]


def bind_effect(gang: GangName, planned: Sequence[Pod]) -> Bind:
    note = {names.BOUND_WITH: ",".join(f"{_short(pod)}={pod.node}" for pod in planned[-_MOST:])}
    noted = [replace(pod, annotations={**pod.annotations, **note}) for pod in planned]
    return Bind(gang, noted[:-_MOST], noted[-_MOST:])


def unbound_marked(members: Iterable[Pod], unbound: Iterable[Pod]) -> dict[PodUid, str]:
    """Returns the unbound pods that a bound member's marker names, each with its intended node."""
    notes = dict.fromkeys(pod.annotations.get(names.BOUND_WITH, "") for pod in members if pod.node)
    intended = dict(item.partition("=")[::2] for note in notes for item in note.split(","))
    return {pod.uid: intended[_short(pod)] for pod in unbound if _short(pod) in intended}
