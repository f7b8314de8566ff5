"""The real extender and dispatcher, between a fake API server and a fake kube-scheduler.

Nothing runs by itself. A test moves the clock, and chooses which request or watch event comes next.
"""

from collections import Counter, deque
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

from nearfit.kube.client import Rejected
from nearfit.model import names
from nearfit.model.errors import NearfitError
from nearfit.model.plan import read_plan
from nearfit.scheduler.cache.gangs import PodGroup
from nearfit.scheduler.dispatcher.effect_runner import EffectRunner
from nearfit.scheduler.dispatcher.membership import Membership
from nearfit.scheduler.dispatcher.planner import Planner
from nearfit.scheduler.dispatcher.planner_protocol import read_ticket, write_answer
from nearfit.scheduler.dispatcher.service import DispatcherService
from nearfit.scheduler.extender.preemptor import Preemptor
from nearfit.scheduler.extender.verbs import Extender
from nearfit.scheduler.framework.cycle import Profile
from nearfit.scheduler.framework.pods import GangName
from nearfit.scheduler.queue.dispatch_cycle import Dispatcher
from nearfit.scheduler.queue.manager import QueueOptions, QueueStats
from tests.support.node import GIB, MEMORY
from tests.support.scheduling import cache_of, pod
from tests.support.stepped_loop import SteppedLoop

_SETTINGS = SimpleNamespace(preemption=True, protect_new_pods=0)


def gated(name, *sizes, gang="", gate=True, **fields):
    fields = {"scheduler": "nearfit", "gates": (names.GATE,) * gate} | fields
    return pod(name, *sizes, labels={names.POD_GROUP: gang} if gang else {}, **fields)


def pod_group(name, *args, **fields):
    return PodGroup(GangName("default", name), name, *args, **fields)


class World:
    def __init__(self, *nodes, **options):
        self.nodes, self.options = {node.name: node for node in nodes}, QueueOptions(**options)
        self.now = 1000.0
        self.pods, self.groups, self.statuses, self.budgets = {}, {}, {}, {}
        self.events, self.evicted, self.started = [], [], []
        self.refused_bindings, self.refuses_evictions = set(), False
        self.live_planners = set()
        self.barred = set()
        """Pairs of a pod and a node that only kube-scheduler knows to be impossible."""
        self.active, self.assumed, self.held = {}, {}, set()
        """kube-scheduler's queue, the pods that passed its filters, and those whose bind calls are open."""
        self._loop = None
        self.restart()

    # The scheduler's process.

    def restart(self):
        """Kills the process. Its requests that have not been made are lost, and its open calls fail."""
        if self._loop:
            self._loop.kill()
        self.active |= dict.fromkeys(sorted(self.held))
        self.held, self.watch_events, self._loop = set(), deque(), SteppedLoop(self._clock)
        self.cache, self.stats, profile = self._list(), QueueStats(), Profile()
        self._membership = members = Membership(self, "kube-system", "nearfit", self._clock)
        members.elector.take_over()
        preemptor = Preemptor(_SETTINGS, self.cache, lambda: self.budgets, self, self, self._clock)
        self._service = DispatcherService(
            partial(
                Dispatcher, self.cache, profile, self.options, members.planners, self.stats, preemptor.rules
            ),
            members.elector,
            EffectRunner(self, self, self, "status writer", lambda: bool(self.live_planners), self._clock),
            not_ready_reason=lambda: "",
            clock=self._clock,
        )
        self.cache.on_pod = self._service.on_pod
        self._extender = Extender(
            profile, self.cache, lambda: "", preemptor, self._service, self, self._clock
        )

    @property
    def manager(self):
        return self._service.dispatcher.manager

    @property
    def requests(self):
        """The writes that the scheduler has begun, and that the API server has yet to receive."""
        return self._loop.jobs

    def _clock(self):
        return self.now

    def _list(self):
        cache = cache_of(*self.nodes.values(), *self.pods.values())
        cache.gangs.groups = dict(self.groups)
        return cache

    # The API server, as its other clients use it.

    def add(self, *pods):
        for new in pods:
            self._put(replace(new, created=self.now))
            self.now += 0.001

    def add_gang(self, name, count, *sizes, min_member=None, timeout=None, **fields):
        self.set_group(name, pod_group(name, min_member or count, timeout))
        self.add(*(gated(f"{name}-{number}", *sizes, gang=name, **fields) for number in range(count)))

    def set_group(self, name, group):
        gang = GangName("default", name)

        def store(groups):
            groups.pop(gang, None)
            groups.update({gang: group} if group else {})

        store(self.groups)
        self.watch_events.append(lambda: (store(self.cache.gangs.groups), self._service.on_pod_group(gang)))

    def delete(self, *uids):
        for uid in uids:
            if self.pods.pop(uid, None):
                self.watch_events.append(partial(self.cache.remove_pod, uid))

    def bound(self, prefix=""):
        return {uid: found.node for uid, found in self.pods.items() if found.node and uid.startswith(prefix)}

    def reasons(self, name):
        return [reason for about, reason, _ in self.events if about == name]

    def _put(self, new):
        self.pods[new.uid] = new
        self.watch_events.append(partial(self.cache.set_pod, new))
        if not new.node and not new.gates and new.uid not in self.held and new.uid not in self.assumed:
            self.active[new.uid] = None

    # The API server, as the scheduler uses it. A pod's name is also its UID.

    def record(self, about, event, host=""):
        self.events.append((about.name, event.reason, event.message))

    def send(self, permission, path, body):
        name = path.split("/")[-1 if permission == "patch pods" else -2].replace("%2B", "+")
        if permission == "patch podgroups/status":
            return self._patch_status(name, body["status"])
        if name not in self.pods:
            return False
        write = {
            "patch pods": self._patch,
            "create pods/binding": self._bind,
            "create pods/eviction": self._evict,
        }
        write[permission](self.pods[name], body)
        return True

    def _patch_status(self, name, status):
        if group := self.groups.get(GangName("default", name)):
            self.statuses[name] = status
            self.set_group(name, group._replace(status_message=status["message"]))
        return bool(group)

    def _patch(self, found, body, **fields):
        merged = {**found.annotations, **body["metadata"]["annotations"], names.WOKEN: None}
        fields |= {"gates": ()} if "spec" in body else {}
        self._put(replace(found, annotations={k: v for k, v in merged.items() if v is not None}, **fields))

    def _bind(self, found, binding):
        node = binding["target"]["name"]
        if found.node or found.uid in self.refused_bindings:
            raise Rejected("HTTP 409")
        assert not found.gates and (found.uid, node) not in self.barred
        self._patch(found, binding, node=node)
        self.started.append(found.uid)
        self._assert_not_oversold(node)

    def _evict(self, found, _):
        if self.refuses_evictions:
            raise NearfitError("HTTP 429")
        self.evicted.append(found.uid)
        self.delete(found.uid)

    def _assert_not_oversold(self, node):
        used, gpus = Counter(), self.nodes[node].state.machine.gpu
        for other in self.pods.values():
            if other.node == node and names.PLAN in other.annotations:
                plan = read_plan(other.annotations[names.PLAN]).gpus
                used.update({uuid: gpus[uuid].allocatable for uuid in plan.get(names.WHOLE_GPU, ())})
                sliced = plan.get("main", ())
                used.update({uuid: other.total(MEMORY) * GIB // len(sliced) for uuid in sliced})
        assert all(size <= gpus[uuid].allocatable for uuid, size in used.items()), f"{node} is oversold"

    # Each of these is one step of one party. They may come in any order.

    def deliver(self):
        if self.watch_events:
            self.watch_events.popleft()()

    def dispatch(self):
        for planner in sorted(self.live_planners):
            self._membership.planners.renew(planner, self.now)
        self.cache.expire(self.now)
        self._loop.call(self._service.run_once)

    def write(self, index=0):
        self._loop.run_job(index)

    def answer_tickets(self):
        """Each live planner answers from a current cache that lacks the leader's reservations."""
        for found in list(self.pods.values()) if self.live_planners else ():
            ticket = read_ticket(found)
            if ticket and ticket.planner in self.live_planners and names.PROPOSAL not in found.annotations:
                planner = Planner(self._list(), Profile(), self._membership, False, lambda: "")
                answer = write_answer(ticket.id, planner.plan(ticket))
                self._patch(found, {"metadata": {"annotations": answer}})

    def call_filter(self, index=0):
        if not self.active:
            return
        del self.active[uid := list(self.active)[index % len(self.active)]]
        offered = [name for name in self.nodes if (uid, name) not in self.barred]
        found = self.pods.get(uid)
        if not found or found.node or uid in self.held or not offered:
            return
        if passed := self._loop.call(self._extender.filter, found, offered).passed:
            self.assumed[uid] = passed[0]

    def call_bind(self, index=0):
        if not self.assumed:
            return
        node = self.assumed.pop(uid := list(self.assumed)[index % len(self.assumed)])
        self.held.add(uid)
        self._loop.start(self._bind_call(uid, node))

    async def _bind_call(self, uid, node):
        try:
            await self._extender.bind(uid, node)
        except NearfitError:
            self.active[uid] = None
        self.held.discard(uid)

    def settle(self, seconds=3, step=0.5):
        """Lets every party keep up for so many seconds."""
        for _ in range(int(seconds / step)):
            for _ in range(3):
                self.answer_tickets()
                while self.watch_events:
                    self.deliver()
                self.dispatch()
                for queue, call in ((self.active, self.call_filter), (self.assumed, self.call_bind)):
                    for _ in range(len(queue)):
                        call()
                    while self.requests:
                        self.write()
            self.now += step
            # kube-scheduler retries its unschedulable pods from time to time.
            self.active |= {
                uid: None
                for uid, found in self.pods.items()
                if not (found.node or found.gates or self.cache.gangs.waits_for_gang(found))
            }
