"""For QRM's containers: moving their pages, writing their knobs, and pinning bound pods in systemd."""

import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future

from prometheus_client import CollectorRegistry, Counter

from nearfit.config.knobs import is_safe
from nearfit.config.qrm import QrmSettings
from nearfit.host.cgroup_names import container_of
from nearfit.host.cgroups import Cgroups, PodCgroup
from nearfit.host.files import list_names
from nearfit.host.migration import migrate_pages
from nearfit.host.pod_logs import ContainerNameCache
from nearfit.model.allocation import QRM
from nearfit.model.errors import NearfitError, quote
from nearfit.model.qrm import Entry, Knob
from nearfit.model.state import NodeState
from nearfit.model.units import PodUid
from nearfit.node.enforcers.qrm_pins import BoundPodPins
from nearfit.node.manager.protocols import Enforcer
from nearfit.placement.qrm.sets import Nodes, Sets
from nearfit.runtime.conditions import Conditions
from nearfit.runtime.tasks import TaskRunner

log = logging.getLogger(__name__)

_Key = tuple[PodUid, str]

_KNOB_SECONDS = 5
_MOVERS = 2
# New pages land on the old nodes until the caller has applied a cpuset, so we move them a second time.
_CALLER_APPLIES_WITHIN = 12
_MIGRATE_ON_CHANGE = Knob("1", "cpuset", {"v1": "cpuset.memory_migrate"})


class QrmMemory(Enforcer):
    """It has threads of its own, because the kernel can take minutes to move pages or to apply a knob."""

    def __init__(
        self,
        settings: QrmSettings,
        state: Callable[[], NodeState],
        conditions: Conditions,
        registry: CollectorRegistry | None = None,
    ) -> None:
        self._settings, self._state, self._conditions = settings, state, conditions
        self._migrations = Counter(
            "nearfit_page_migrations",
            "Times that a container's pages were moved, as ok or error.",
            ["result"],
            registry=registry,
        )
        self._cgroups, self._names = Cgroups(settings.cgroup_root), ContainerNameCache(settings.log_root)
        self._pins = BoundPodPins(settings.host_root, self._cgroups)
        self._seen: NodeState | None = None
        self._sets: dict[_Key, Nodes] = {}
        self._moves: dict[_Key, Future[None]] = {}
        self._due: dict[_Key, list[float]] = {}
        self._knobs_due = 0.0

    def start(self, tasks: TaskRunner) -> None:
        self._movers = tasks.pool("page migration", _MOVERS)
        tasks.start("QRM memory", lambda: self._run(tasks))

    def _run(self, tasks: TaskRunner) -> None:
        while tasks.is_running:
            with self._conditions.noting("QRM cgroups"):
                self._step()
            tasks.sleep(1)

    def _step(self) -> None:
        state = self._state()
        if state is not self._seen:
            now = Sets(state)
            sets = {
                (pod, name): now.of(pod, e)
                for pod, allocation in state.of(QRM).items()
                for name, e in allocation.qrm.items()
            }
            # A container that is new to us may have run anywhere: before a crash, or before it was asked for.
            shrunk = [key for key, nodes in sets.items() if nodes and self._sets.get(key, now.every) - nodes]
            self._seen, self._sets = state, sets
            self._due = {key: times for key, times in self._due.items() if times and key in sets}
            self._due |= {key: [0, time.monotonic() + _CALLER_APPLIES_WITHIN] for key in shrunk}
        due = {key for key, times in self._due.items() if times and times[0] <= time.monotonic()}
        # A move that has not begun will read the newest set when it does.
        self._moves = {key: move for key, move in self._moves.items() if not (move.running() or move.done())}
        for key, cgroups in list(self._find(due - self._moves.keys())):
            self._moves[key] = self._movers.submit(self._move_pages, key, cgroups)
        for key in due:
            del self._due[key][0]
        if time.monotonic() >= self._knobs_due:
            self._knobs_due = time.monotonic() + _KNOB_SECONDS
            self._conditions.set("QRM knobs", list(self._write_knobs(state)))
        self._conditions.set("QRM pins", list(self._pins.apply(state)))

    def _find(self, keys: set[_Key]) -> Iterator[tuple[_Key, list[PodCgroup]]]:
        """The cgroups of those of these containers that are running."""
        if not keys:
            return
        pods, names = self._cgroups.pods(), self._names.read()
        for pod, container in sorted(keys):
            children = list_names(pods[pod].path) if pod in pods else ()
            if own := [
                name for name in children if names.container(container_of(name), pod) == (pod, container)
            ]:
                yield (pod, container), [pods[pod].child(name) for name in own]

    def _move_pages(self, key: _Key, cgroups: list[PodCgroup]) -> None:
        targets = self._sets.get(key, frozenset())
        sources = Sets(self._state()).every - targets
        try:
            for cgroup in cgroups if sources and targets else ():
                for pid in cgroup.pids():
                    migrate_pages(pid, sources, targets)
            self._migrations.labels("ok").inc()
        except (NearfitError, OSError) as error:
            self._migrations.labels("error").inc()
            pod, container = key[0], quote(key[1])
            log.warning(
                "could not move the pages of %s in pod %s: %s", container, pod, error, extra={"pod_uid": pod}
            )
        except Exception:
            log.exception("moving pages failed")

    def _knobs_of(self, entry: Entry) -> dict[str, Knob]:
        knobs = {
            name: knob for name, knob in entry.knobs.items() if knob.controller and knob.files and knob.value
        }
        if self._settings.qrm_memory_migrate and not entry.binding:
            knobs["memory_migrate"] = _MIGRATE_ON_CHANGE
        return knobs

    def _write_knobs(self, state: NodeState) -> Iterator[str]:
        wanted = {
            (pod, name): knobs
            for pod, allocation in state.of(QRM).items()
            for name, e in allocation.qrm.items()
            if (knobs := self._knobs_of(e))
        }
        for key, cgroups in self._find(set(wanted)):
            for cgroup in cgroups:
                for name, knob in wanted[key].items():
                    if cause := _write(cgroup, knob):
                        which = f"The knob {quote(name)} of {quote(key[1])} in pod {key[0]}"
                        yield f"{which} cannot be set to {quote(knob.value)}: {cause}."


def _write(cgroup: PodCgroup, knob: Knob) -> str:
    """Returns why the write failed, or nothing."""
    if not is_safe(knob):
        return "it names no file of a controller"
    try:
        if file := knob.files.get("v1" if cgroup.v1 else "v2"):
            cgroup.write(knob.controller, file, knob.value)
    except OSError as error:
        return str(error.strerror)
    return ""
