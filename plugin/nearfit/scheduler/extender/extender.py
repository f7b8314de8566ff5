"""The four verbs. They run on one event loop, and only `bind` gives way, after it has decided."""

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
from nearfit.scheduler.extender.preemptor import Preemptor
from nearfit.scheduler.framework.cluster import BOUND_SECONDS, RESERVED_SECONDS
from nearfit.scheduler.framework.effort import OutOfTime
from nearfit.scheduler.framework.framework import Attempt, Choice, Profile
from nearfit.scheduler.framework.pods import Pod
from nearfit.scheduler.framework.preemption import Candidate
from nearfit.scheduler.framework.reasons import reasons
from nearfit.scheduler.framework.table import Mask, Numbers, Table
from nearfit.scheduler.informers import Mirror
from nearfit.scheduler.queue.barrier import Verdict

log = logging.getLogger(__name__)

_MOST_CHECKED = 100


class Filtered(NamedTuple):
    passed: Sequence[str]
    failed: Mapping[str, str]


class Dispatch(Protocol):
    """It has the word on gangs, and on pods that it has released."""

    def filter(self, pod: Pod, offered: Collection[str]) -> Verdict | None: ...

    def holds_back(self, pod: Pod) -> bool: ...

    async def bind(self, pod: Pod, node: str) -> None: ...


class Extender:
    def __init__(
        self,
        profile: Profile,
        mirror: Mirror,
        preemptor: Preemptor,
        dispatch: Dispatch,
        server: ApiServer,
        clock: Callable[[], float],
    ) -> None:
        self.turned_away: set[str] = set()
        """The names of the schedulers whose pods we have kept waiting."""
        self._profile, self._mirror, self._preemptor, self._server, self._clock = (
            profile,
            mirror,
            preemptor,
            server,
            clock,
        )
        self._cluster, self._dispatch = mirror.cluster, dispatch
        self._passed: tuple[int, Sequence[str], Numbers] = -1, (), np.zeros(0)
        """The last open answer, with its columns. The next call brings the same nodes back."""

    def filter(self, pod: Pod, nodes: Sequence[str]) -> Filtered:
        """One node, which is then reserved. If kube-scheduler has its own reasons to choose, all that fit."""
        self._require_books()
        if bound := self._cluster.pods.get(pod.uid, pod).node:
            raise NearfitError(f"the pod is already on node {quote(bound)}")
        if verdict := self._dispatch.filter(pod, nodes):
            return (
                Filtered([verdict.node], {})
                if verdict.node
                else Filtered([], dict.fromkeys(nodes, verdict.refusal))
            )
        self._cluster.release(pod.uid)
        awaited, candidate = self._preemptor.awaited(pod), None
        with self._cluster.seen_by(pod) as table:
            attempt, offered = self._attempt(pod, table), _columns(table, nodes)
            feasible = attempt.filter(table.mask(offered))
            is_open = pod.has_preferences or not pod.limits
            if is_open and attempt.is_exact and feasible.any():
                fits = feasible[offered]
                passed = nodes if fits.all() else list(compress(nodes, fits.tobytes()))
                self._passed = table.renumbered, passed, offered[fits]
                return Filtered(passed, {})
            choices = _first_choices(attempt, feasible, _MOST_CHECKED if is_open else 1)
            passed = [table.view(choice.column).node.name for choice in choices]
            failed = {} if passed else reasons(attempt)
            if not passed and not awaited:
                # Nodes that kube-scheduler turned down for their totals may have the better victims.
                among = table.alive if pod.is_plain else table.mask(offered)
                candidate = self._preemptor.search(self._attempt(pod, table, everything=True), among)
        if len(passed) == 1:
            self._cluster.reserve(pod, passed[0], choices[0].allocation, self._clock() + RESERVED_SECONDS)
        if not passed:
            self.turned_away.add(pod.scheduler)
            if not awaited:
                self._preemptor.follow(pod, candidate, evict=True)
            if (node := candidate.node if candidate else awaited) and failed:
                told = node if node in failed else next(iter(failed))
                failed[told] += f"; pods on {node} are ending, and their room is kept for this one"
        return Filtered(passed, failed)

    def prioritize(self, pod: Pod, nodes: Sequence[str]) -> Numbers:
        """From 0 to 100, in their order."""
        self._require_books()
        with self._cluster.seen_by(pod) as table:
            is_known = self._passed[:2] == (table.renumbered, nodes)
            offered = self._passed[2] if is_known else _columns(table, nodes)
            attempt, every = self._attempt(pod, table), np.zeros(len(table))
            columns, scores = attempt.score(attempt.filter(table.mask(offered)))
            every[columns] = scores
            return every.take(offered)

    def preempt(self, pod: Pod, proposed: Mapping[str, Collection[PodUid]]) -> Candidate | None:
        """kube-scheduler's victims free totals. Ours free a real fit."""
        self._require_books()
        if self._dispatch.holds_back(pod) or self._preemptor.awaited(pod):
            return None
        with self._cluster.seen_by(pod) as table:
            by_column = dict(zip(_columns(table, proposed).tolist(), proposed.values(), strict=True))
            found = self._preemptor.amend(self._attempt(pod, table, everything=True), by_column)
        # It would delete only those on one node, and leave a gang half alive if it were cut short.
        is_ours_to_end = found is not None and any(victim.gang for victim in found.victims)
        self._preemptor.follow(pod, found, evict=is_ours_to_end)
        return found if found and found.victims and not is_ours_to_end else None

    async def bind(self, uid: PodUid, node: str) -> None:
        self._require_books()
        cluster = self._cluster
        pod = promise.pod if (promise := cluster.reservations.get(uid)) else await self._seen(uid)
        if pod.node and not promise:
            raise NearfitError(f"the pod is already on node {quote(pod.node)}")
        if self._dispatch.holds_back(pod):
            await self._dispatch.bind(pod, node)
            return
        # It holds until the watch shows the pod bound. So it does if the write gets no answer.
        expires = self._clock() + BOUND_SECONDS
        if pod.node != node or not (planned := cluster.confirm(uid, expires)):
            cluster.release(uid)
            cluster.reserve(pod, node, self._choice_on(pod, node).allocation, expires)
            planned = cluster.reservations[uid].pod
        try:
            await asyncio.to_thread(writes.bind, self._server, planned)
        except Rejected:
            cluster.release(uid)
            raise
        log.debug("bound %s to %s", pod.key, node, extra={"event": "Bound", "pod_uid": uid})

    async def _seen(self, uid: PodUid) -> Pod:
        """kube-scheduler's watch may be a moment ahead of ours."""
        for pause in (0.01, 0.05, 0.2, 1):
            if uid not in self._cluster.pods:
                await asyncio.sleep(pause)
        if uid not in self._cluster.pods:
            raise NearfitError(f"the API server has no pod with the UID {quote(uid)}")
        return self._cluster.pods[uid]

    def _choice_on(self, pod: Pod, node: str) -> Choice:
        with self._cluster.seen_by(pod) as table:
            attempt = self._attempt(pod, table)
            if choice := next(attempt.choices(attempt.filter(table.mask(_columns(table, [node])))), None):
                return choice
            raise NearfitError(f"the pod no longer fits {node}: {attempt.why(table.columns[node]).message}")

    def _attempt(self, pod: Pod, table: Table, *, everything: bool = False) -> Attempt:
        """Unless asked, it leaves out what kube-scheduler has checked already."""
        skip = (
            ()
            if everything
            else ("NodeAffinity",)
            if self._cluster.keeps_room
            else ("NodeAffinity", "Resources")
        )
        attempt = Attempt(self._profile, pod, table, self._cluster.mix, skip)
        if attempt.status.failed:
            raise NearfitError(attempt.status.message)
        return attempt

    def _require_books(self) -> None:
        if trouble := self._mirror.trouble:
            raise NearfitError(f"nearfit {trouble}")


def _first_choices(attempt: Attempt, feasible: Mask, most: int) -> list[Choice]:
    found: list[Choice] = []
    try:
        found.extend(islice(attempt.choices(feasible), most))
    except OutOfTime:
        if not found:
            raise
    return found


def _columns(table: Table, nodes: Collection[str]) -> Numbers:
    try:
        return np.fromiter(map(table.columns.__getitem__, nodes), np.intp, len(nodes))
    except KeyError as error:
        raise NearfitError(
            f"the API server has not told nearfit of the node {quote(error.args[0])}"
        ) from None
