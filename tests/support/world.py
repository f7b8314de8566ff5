"""A cluster as values, around the real dispatcher: an API server whose news is late, and a kube-scheduler."""

from collections import Counter, deque
from dataclasses import replace

from nearfit.model import names
from nearfit.model.errors import NearfitError
from nearfit.model.plan import Plan, read_plan
from nearfit.scheduler.cache.gangs import PodGroup
from nearfit.scheduler.framework.cycle import Profile
from nearfit.scheduler.framework.pods import GangName
from nearfit.scheduler.framework.victims import PreemptionRules
from nearfit.scheduler.queue.assignment import NoFit, plan
from nearfit.scheduler.queue.dispatch_cycle import Dispatcher
from nearfit.scheduler.queue.effects import (
    Bind,
    Evict,
    RecordEvent,
    Refuse,
    Release,
    RequestPlan,
    SetStatus,
    Unmark,
)
from nearfit.scheduler.queue.manager import QueueOptions, QueueStats
from nearfit.scheduler.queue.planners import Planners
from tests.support.node import GIB, MEMORY
from tests.support.scheduling import cache_of, pod


def gated(name, *sizes, gang="", gate=True, **fields):
    fields = {"scheduler": "nearfit", "gates": (names.GATE,) * gate} | fields
    return pod(name, *sizes, labels={names.POD_GROUP: gang} if gang else {}, **fields)


class World:
    def __init__(self, *nodes, **options):
        self.nodes, self.options, self.now = (
            {node.name: node for node in nodes},
            QueueOptions(**options),
            1000.0,
        )
        self.pods, self.groups, self.statuses, self.budgets = {}, {}, {}, {}
        self.events, self.evicted, self.started = [], [], []
        self.active, self.assumed = {}, {}
        """kube-scheduler's queue, and the pods whose bind calls it has yet to make."""
        self.barred = set()
        """Pairs of a pod and a node that only kube-scheduler knows to be impossible."""
        self.alive, self.refusing = set(), set()
        self.held, self.refuses_evictions = set(), False
        self.restart()

    def restart(self):
        self.cache = cache_of(*self.nodes.values(), *self.pods.values())
        self.cache.gangs.groups.update(self.groups)
        self.planners, self.stats, self.news, self.work = Planners(), QueueStats(), deque(), []
        self.dispatcher = Dispatcher(
            self.cache, Profile(), self.options, self.planners, self.stats, self._rules
        )
        self.cache.on_pod = self.dispatcher.note
        self.dispatcher.step(self.now, most=0)
        self._fail(list(self.held))

    def _rules(self):
        return PreemptionRules(self.now, 0, self.budgets, self.cache.reservations, self.cache.gangs)

    # The API server.

    def add(self, *pods):
        for new in pods:
            self._put(replace(new, created=self.now))
            self.now += 0.001

    def add_gang(self, name, count, *sizes, min_member=None, timeout=None, **fields):
        self.set_group(name, PodGroup(name, min_member or count, timeout))
        self.add(*(gated(f"{name}-{number}", *sizes, gang=name, **fields) for number in range(count)))

    def set_group(self, name, group):
        gang = GangName("default", name)

        def apply(groups):
            groups.pop(gang, None)
            groups.update({gang: group} if group else {})

        apply(self.groups)
        self.news.append(
            lambda: (apply(self.cache.gangs.groups), self.dispatcher.manager.dirty.update({gang: None}))
        )

    def _put(self, new):
        self.pods[new.uid] = new
        self.news.append(lambda: self.cache.set_pod(new))
        if not new.node and not new.gates and new.uid not in self.held and new.uid not in self.assumed:
            self.active[new.uid] = None

    def delete(self, *uids):
        for uid in uids:
            if self.pods.pop(uid, None):
                self.news.append(lambda uid=uid: self.cache.remove_pod(uid))

    def bound(self, prefix=""):
        return {uid: found.node for uid, found in self.pods.items() if found.node and uid.startswith(prefix)}

    def _bind(self, planned):
        found = self.pods.get(planned.uid)
        if found is None or found.node or planned.uid in self.refusing:
            return False
        assert not found.gates and (found.uid, planned.node) not in self.barred
        self._put(replace(found, node=planned.node, annotations=planned.annotations))
        self.started.append(found.uid)
        used = Counter()
        for other in (other for other in self.pods.values() if other.node == planned.node):
            gpus = (
                read_plan(other.annotations[names.PLAN]).gpus["main"]
                if names.PLAN in other.annotations
                else ()
            )
            used.update({uuid: other.total(MEMORY) * GIB // len(gpus) for uuid in gpus})
        assert all(
            size <= self.nodes[planned.node].state.machine.gpu[uuid].allocatable
            for uuid, size in used.items()
        )
        return True

    # The effects, each as its separate writes.

    def _writes(self, effect):
        match effect:
            case Release(found) if found.uid in self.pods:
                self._put(replace(self.pods[found.uid], gates=()))
            case RequestPlan(planner, ticket, pods) if planner in self.alive:
                assignments = plan(Profile(), cache_of(*self.nodes.values(), *self.pods.values()), pods, {})
                yield
                assignments = () if isinstance(assignments, NoFit) else assignments
                self.dispatcher.dispatching.answer(
                    ticket, {p.uid: (n, g and Plan.of(g)) for p, n, g in assignments}
                )
            case Bind(gang, first, last):
                written, error = [], ""
                for some in (first, last):
                    for planned in () if error else some:
                        written += [planned.uid] * self._bind(planned)
                        error = error if planned.uid in written else "refused"
                        yield
                self.dispatcher.permit.bound(gang, written, error)
                self._fail([planned.uid for planned in (*first, *last)])
            case Evict(victims, marks, _, _):
                for found in filter(None, (self.pods.get(mark.uid) for mark in marks)):
                    self._put(replace(found, annotations={**found.annotations, names.ENDING: found.uid}))
                for victim in () if self.refuses_evictions else sorted(victims, key=marks.__contains__):
                    yield
                    self.evicted += [victim.uid] * (victim.uid in self.pods)
                    self.delete(victim.uid)
            case Unmark(found) if found.uid in self.pods:
                self._put(replace(self.pods[found.uid], annotations={**found.annotations, names.ENDING: ""}))
            case RecordEvent():
                self.events.append(
                    (effect.gang.name if effect.gang else effect.pods[0].name, effect.reason, effect.message)
                )
            case SetStatus(gang, status):
                self.statuses[gang.name] = status

    def _fail(self, uids):
        self.active |= dict.fromkeys(self.held.intersection(uids))
        self.held -= set(uids)

    def _collect(self):
        for effect in self.dispatcher.take_effects():
            if isinstance(effect, Refuse):
                self._fail(effect.uids)
            else:
                self.work.append(self._writes(effect))

    # Each of these is one step of one party. They may come in any order.

    def deliver(self):
        if self.news:
            self.news.popleft()()

    def think(self):
        for planner in self.alive:
            self.planners.renew(planner, self.now)
        self.cache.expire(self.now)
        self.dispatcher.step(self.now)
        self._collect()

    def write(self, index=0):
        if self.work and next(work := self.work[index % len(self.work)], "done") == "done":
            self.work.remove(work)

    def schedule(self, index=0):
        if not self.active:
            return
        del self.active[uid := list(self.active)[index % len(self.active)]]
        offered = [name for name in self.nodes if (uid, name) not in self.barred]
        if (found := self.pods.get(uid)) and not found.node and offered:
            self.dispatcher.catch_up(self.now)
            verdict = self.dispatcher.permit.filter(found, offered)
            if verdict is None or verdict.node:
                self.assumed[uid] = verdict and verdict.node
            self._collect()

    def call_bind(self, index=0):
        if not self.assumed:
            return
        node = self.assumed.pop(uid := list(self.assumed)[index % len(self.assumed)])
        self.dispatcher.catch_up(self.now)
        self._collect()
        if (found := self.pods.get(uid)) is None or found.node:
            return
        if node and self.dispatcher.permit.waits_for_gang(found):
            self.held.add(uid)
            try:
                self.dispatcher.permit.hold_bind_call(found, node)
            except NearfitError:
                self._fail([uid])
        elif self.dispatcher.permit.waits_for_gang(found) or not self._bind_alone(found):
            self.active[uid] = None
        self._collect()

    def _bind_alone(self, found):
        """As the extender does."""
        if not (planned := self.cache.confirm(found.uid, self.now + 300)):
            rejected_nodes = {found.shape: [node for uid, node in self.barred if uid == found.uid]}
            if isinstance(assignments := plan(Profile(), self.cache, [found], rejected_nodes), NoFit):
                return False
            self.cache.reserve(*assignments[0], self.now + 300)
            planned = self.cache.reservations[found.uid].pod
        return self._bind(planned) or self.cache.release(found.uid)

    def settle(self, seconds=3, step=0.5):
        """Every party keeps up, for so long."""
        for _ in range(int(seconds / step)):
            for _ in range(3):
                while self.news:
                    self.deliver()
                self.think()
                while self.work:
                    self.write()
                for queue, act in ((self.active, self.schedule), (self.assumed, self.call_bind)):
                    for _ in range(len(queue)):
                        act()
            self.now += step
            # The waker.
            self.active |= {
                uid: None
                for uid, found in self.pods.items()
                if not (found.node or found.gates or self.cache.gangs.waits_for_gang(found))
            }

    def reasons(self, name):
        return [reason for about, reason, _ in self.events if about == name]
