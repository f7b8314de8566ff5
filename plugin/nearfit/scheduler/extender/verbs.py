"""The extender's four verbs. They run on one event loop, and only `bind` ever awaits."""

import asyncio
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import compress, islice
from typing import NamedTuple, Protocol

import numpy as np

from nearfit.kube.client import ApiServer, Rejected
from nearfit.model.errors import NearfitError, quote
from nearfit.model.units import PodUid
from nearfit.scheduler import api_writes as writes
from nearfit.scheduler.cache.cluster import BOUND_SECONDS, RESERVED_SECONDS, Cache
from nearfit.scheduler.extender.preemptor import Preemptor
from nearfit.scheduler.framework.cycle import Choice, Profile, SchedulingCycle
from nearfit.scheduler.framework.node_table import Mask, NodeTable, Numbers
from nearfit.scheduler.framework.pods import Pod
from nearfit.scheduler.framework.preemption import Candidate
from nearfit.scheduler.framework.reasons import reasons
from nearfit.scheduler.framework.search_budget import OutOfTime
from nearfit.scheduler.queue.permit import Verdict

log = logging.getLogger(__name__)

_MOST_CHECKED = 100


class Filtered(NamedTuple):
    passed: Sequence[str]
    failed: Mapping[str, str]


class Dispatch(Protocol):
    """The dispatcher, which decides for gangs and for the pods that it has released."""

    def filter(self, pod: Pod, offered: Collection[str]) -> Verdict | None: ...

    def waits_for_gang(self, pod: Pod) -> bool: ...

    async def bind(self, pod: Pod, node: str) -> None: ...


class Extender:
    def __init__(
        self,
        profile: Profile,
        cache: Cache,
        not_ready_reason: Callable[[], str],
        preemptor: Preemptor,
        dispatch: Dispatch,
        server: ApiServer,
        clock: Callable[[], float],
    ) -> None:
        self.served_schedulers: set[str] = set()
        """The names of the schedulers whose unschedulable pods the requeuer looks after."""
        self._profile, self._cache, self._not_ready_reason = profile, cache, not_ready_reason
        self._preemptor, self._dispatch, self._server, self._clock = preemptor, dispatch, server, clock
        self._passed: tuple[int, Sequence[str], Numbers] = -1, (), np.zeros(0)
        """The last list of passed nodes, with their columns.

        The prioritize call brings the same list back.
        """

    def filter(self, pod: Pod, nodes: Sequence[str]) -> Filtered:
        """Reserves and returns one node. If kube-scheduler has preferences to weigh, it gets all that fit."""
        self._require_ready()
        if bound := self._cache.pods.get(pod.uid, pod).node:
            raise NearfitError(f"the pod is already on node {quote(bound)}")
        if verdict := self._dispatch.filter(pod, nodes):
            return (
                Filtered([verdict.node], {})
                if verdict.node
                else Filtered([], dict.fromkeys(nodes, verdict.refusal))
            )
        self._cache.release(pod.uid)
        nominated_node, candidate = self._preemptor.nominated_node(pod), None
        with self._cache.snapshot_for(pod) as table:
            cycle, offered = self._cycle(pod, table), _columns(table, nodes)
            feasible = cycle.filter(table.mask(offered))
            is_open = pod.has_preferences or not pod.limits
            if is_open and cycle.is_exact and feasible.any():
                fits = feasible[offered]
                passed = nodes if fits.all() else list(compress(nodes, fits.tobytes()))
                self._passed = table.renumbered, passed, offered[fits]
                return Filtered(passed, {})
            choices = _first_choices(cycle, feasible, _MOST_CHECKED if is_open else 1)
            passed = [table.info(choice.column).node.name for choice in choices]
            failed = {} if passed else reasons(cycle)
            if not passed and not nominated_node:
                # A node that kube-scheduler rejected for its totals may have cheaper victims.
                among = table.alive if pod.is_fully_modelled else table.mask(offered)
                candidate = self._preemptor.search(self._cycle(pod, table, everything=True), among)
        if len(passed) == 1:
            self._cache.reserve(pod, passed[0], choices[0].allocation, self._clock() + RESERVED_SECONDS)
        if not passed:
            self.served_schedulers.add(pod.scheduler)
            if not nominated_node:
                self._preemptor.nominate(pod, candidate, evict=True)
            if (node := candidate.node if candidate else nominated_node) and failed:
                shown = node if node in failed else next(iter(failed))
                failed[shown] += (
                    f"; pods on {node} are terminating, and their capacity is reserved for this pod"
                )
        return Filtered(passed, failed)

    def prioritize(self, pod: Pod, nodes: Sequence[str]) -> Numbers:
        """Returns a score from 0 to 100 for each node, in the given order."""
        self._require_ready()
        with self._cache.snapshot_for(pod) as table:
            is_known = self._passed[:2] == (table.renumbered, nodes)
            offered = self._passed[2] if is_known else _columns(table, nodes)
            cycle, every = self._cycle(pod, table), np.zeros(len(table))
            columns, scores = cycle.score(cycle.filter(table.mask(offered)))
            every[columns] = scores
            return every.take(offered)

    def preempt(self, pod: Pod, proposed: Mapping[str, Collection[PodUid]]) -> Candidate | None:
        """Replaces kube-scheduler's victims, which free only totals, with victims that let the pod fit."""
        self._require_ready()
        if self._dispatch.waits_for_gang(pod) or self._preemptor.nominated_node(pod):
            return None
        with self._cache.snapshot_for(pod) as table:
            by_column = dict(zip(_columns(table, proposed).tolist(), proposed.values(), strict=True))
            found = self._preemptor.amend(self._cycle(pod, table, everything=True), by_column)
        # kube-scheduler deletes victims on only one node, and if interrupted would leave part of a gang
        # running.
        is_ours_to_end = found is not None and any(victim.gang for victim in found.victims)
        self._preemptor.nominate(pod, found, evict=is_ours_to_end)
        return found if found and found.victims and not is_ours_to_end else None

    async def bind(self, uid: PodUid, node: str) -> None:
        self._require_ready()
        cache = self._cache
        pod = reservation.pod if (reservation := cache.reservations.get(uid)) else await self._seen(uid)
        if pod.node and not reservation:
            raise NearfitError(f"the pod is already on node {quote(pod.node)}")
        if self._dispatch.waits_for_gang(pod):
            await self._dispatch.bind(pod, node)
            return
        # The reservation lasts until the watch shows the pod bound, even if the write gets no answer.
        expires = self._clock() + BOUND_SECONDS
        if pod.node != node or not (planned := cache.confirm(uid, expires)):
            cache.release(uid)
            cache.reserve(pod, node, self._choice_on(pod, node).allocation, expires)
            planned = cache.reservations[uid].pod
        try:
            await writes.bind(self._server, planned)
        except Rejected:
            cache.release(uid)
            raise
        log.debug("bound %s to %s", pod.key, node, extra={"event": "Bound", "pod_uid": uid})

    async def _seen(self, uid: PodUid) -> Pod:
        """kube-scheduler's watch may be a moment ahead of ours."""
        for pause in (0.01, 0.05, 0.2, 1):
            if uid not in self._cache.pods:
                await asyncio.sleep(pause)
        if uid not in self._cache.pods:
            raise NearfitError(f"the API server has no pod with the UID {quote(uid)}")
        return self._cache.pods[uid]

    def _choice_on(self, pod: Pod, node: str) -> Choice:
        with self._cache.snapshot_for(pod) as table:
            cycle = self._cycle(pod, table)
            if choice := next(cycle.choices(cycle.filter(table.mask(_columns(table, [node])))), None):
                return choice
            raise NearfitError(f"the pod no longer fits {node}: {cycle.why(table.columns[node]).message}")

    def _cycle(self, pod: Pod, table: NodeTable, *, everything: bool = False) -> SchedulingCycle:
        """Unless `everything` is set, the cycle skips the filters that kube-scheduler has already run."""
        skip = [] if everything else ["NodeAffinity"]
        if not everything and not self._cache.has_uncounted_reservations:
            skip.append("Resources")
        cycle = SchedulingCycle(self._profile, pod, table, self._cache.histogram, skip)
        if cycle.status.failed:
            raise NearfitError(cycle.status.message)
        return cycle

    def _require_ready(self) -> None:
        if not_ready_reason := self._not_ready_reason():
            raise NearfitError(f"nearfit {not_ready_reason}")


def _first_choices(cycle: SchedulingCycle, feasible: Mask, most: int) -> list[Choice]:
    found: list[Choice] = []
    try:
        found.extend(islice(cycle.choices(feasible), most))
    except OutOfTime:
        if not found:
            raise
    return found


def _columns(table: NodeTable, nodes: Collection[str]) -> Numbers:
    try:
        return np.fromiter(map(table.columns.__getitem__, nodes), np.intp, len(nodes))
    except KeyError as error:
        raise NearfitError(
            f"nearfit has not yet seen the node {quote(error.args[0])} in the API server"
        ) from None
