"""A remote planner. It answers the dispatcher's tickets from its own cache, and decides nothing."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from nearfit.model import names
from nearfit.model.errors import NearfitError
from nearfit.model.units import PodUid
from nearfit.scheduler import api_writes as writes
from nearfit.scheduler.cache.cluster import RESERVED_SECONDS, Cache
from nearfit.scheduler.dispatcher.membership import Membership
from nearfit.scheduler.dispatcher.planner_protocol import Ticket, read_answer, read_ticket, write_answer
from nearfit.scheduler.framework.cycle import Profile
from nearfit.scheduler.framework.node_table import Mask
from nearfit.scheduler.framework.pods import Pod
from nearfit.scheduler.queue.assignment import Assignment, NoFit, Proposal, check, plan
from nearfit.scheduler.queue.planner_requests import LARGEST_SENT
from nearfit.scheduler.queue.planners import owner

log = logging.getLogger(__name__)


@dataclass
class Planner:
    cache: Cache
    profile: Profile
    membership: Membership
    partitions: bool
    not_ready_reason: Callable[[], str]
    _inbox: asyncio.Queue[PodUid] = field(default_factory=asyncio.Queue)
    _owners: tuple[list[str], dict[str, bool]] = field(default_factory=lambda: ([], {}))

    async def run(self) -> None:
        self.cache.on_pod = self._on_pod
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.membership.run(as_planner=True))
            while True:
                pod = self.cache.pods.get(await self._inbox.get())
                ticket = pod and read_ticket(pod)
                if (
                    pod
                    and ticket
                    and ticket.planner == self.membership.leases.identity
                    and not self.not_ready_reason()
                ):
                    tasks.create_task(self._send(pod, write_answer(ticket.id, self.plan(ticket))))
                await asyncio.sleep(0)

    def _on_pod(self, before: Pod | None, after: Pod | None) -> None:
        old, new = (
            pod.annotations.get(names.TICKET) if pod and not pod.node else None for pod in (before, after)
        )
        if after and new and new != old:
            self._inbox.put_nowait(after.uid)
        elif after and not after.node and not new and (decided := read_answer(after)):
            self._adopt(after, decided[1])

    def _adopt(self, pod: Pod, decided: Proposal) -> None:
        """Replaces this planner's reservation with the leader's."""
        self.cache.release(pod.uid)
        if assignments := check(self.profile, self.cache, [pod], decided, {}):
            self.cache.reserve(*assignments[0], self.membership.leases.clock() + RESERVED_SECONDS)

    def plan(self, ticket: Ticket) -> list[Assignment]:
        cache = self.cache
        pods = [cache.pods[uid] for uid in dict.fromkeys(ticket.pods) if uid in cache.pods]
        if not 0 < len(pods) == len(ticket.pods) <= LARGEST_SENT or any(pod.node for pod in pods):
            return []
        for pod in pods:
            cache.release(pod.uid)
        for among in (self._own_nodes(), None) if self.partitions else (None,):
            if not isinstance(assignments := plan(self.profile, cache, pods, {}, among), NoFit):
                # Without a reservation, the next plan would use the same capacity.
                for pod, node, allocation in assignments:
                    cache.reserve(pod, node, allocation, self.membership.leases.clock() + RESERVED_SECONDS)
                return assignments
        return []

    def _own_nodes(self) -> Mask:
        me, table = self.membership.leases.identity, self.cache.table
        live = sorted({me, *self.membership.planners.live(self.membership.leases.clock())})
        if self._owners[0] != live or self._owners[1].keys() != table.columns.keys():
            self._owners = live, {node: owner(node, live) == me for node in table.columns}
        return table.mask([table.columns[node] for node, is_own in self._owners[1].items() if is_own])

    async def _send(self, pod: Pod, answer: dict[str, str]) -> None:
        try:
            await writes.annotate(self.membership.leases.server, pod, answer)
        except NearfitError as error:
            log.warning("could not send the dispatcher a plan for %s: %s", pod.key, error)
