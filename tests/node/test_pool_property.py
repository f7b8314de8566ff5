"""Pods of both kinds in random order, with stale lists and crashes, judged by what containers were told."""

import tempfile
from collections import defaultdict
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from nearfit.model.errors import NearfitError
from tests.support.node import MEMORY, PERCENT, WHOLE
from tests.support.rigs import Desk, gpus_of
from tests.support.runtime import Runtime

REQUESTS = [{WHOLE: 1}, {WHOLE: 2}, {MEMORY: 3}, {MEMORY: 6}, {PERCENT: 50}]
numbers = st.integers(0, 9)


class PoolMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.directory = tempfile.TemporaryDirectory(prefix="nf", dir="/tmp")
        self.desk = Desk(Path(self.directory.name))
        self.runtime = Runtime(self.desk.host)
        self.desk.gpus((8, 0), (8, 0), (8, 1))
        self.desk.start()
        self.pods, self.with_cgroup = [], set()

    def teardown(self):
        try:
            for pod in self.pods:
                self.remove(pod)
            self.desk.kubelet.write_checkpoint()
            self.desk.tick(3)
            self.desk.tick(60)
            assert len(self.desk.kubelet.healthy(MEMORY)) == 24
            assert gpus_of(self.desk.run("all", {WHOLE: 3})) == [0, 1, 2]
        finally:
            self.desk.stop()
            self.runtime.stop()
            self.directory.cleanup()

    def remove(self, pod):
        self.desk.kubelet.pods.pop(pod.uid, None)
        if pod.uid in self.with_cgroup:
            self.desk.host.remove_pod(pod.uid)

    @rule(limits=st.sampled_from(REQUESTS), starts=st.booleans())
    def admit(self, limits, starts):
        """The kubelet's lists are those of the last reconciliation."""
        try:
            pod = self.desk.kubelet.admit("p", {"main": limits})
        except NearfitError:
            return
        self.desk.host.remove_pod(pod.uid)
        self.pods.append(pod)
        if starts:
            self.start(len(self.pods) - 1)

    @precondition(lambda self: self.pods)
    @rule(number=numbers)
    def start(self, number):
        pod = self.pods[number % len(self.pods)]
        if pod.uid in self.desk.kubelet.pods:
            if pod.uid not in self.with_cgroup:
                self.desk.host.add_pod(pod.uid, pod.name, None)
                self.with_cgroup.add(pod.uid)
            try:
                self.desk.kubelet.start_containers(pod)
            except NearfitError:
                return

    @precondition(lambda self: self.pods)
    @rule(number=numbers)
    def end(self, number):
        self.remove(self.pods.pop(number % len(self.pods)))

    @precondition(lambda self: self.pods)
    @rule(number=numbers)
    def force_delete(self, number):
        self.desk.tick()
        self.desk.kubelet.pods.pop(self.pods[number % len(self.pods)].uid, None)

    @rule(seconds=st.sampled_from([1, 3, 100]))
    def reconcile(self, seconds):
        self.desk.tick(seconds)
        for pod in self.desk.kubelet.pods.values():
            for resource, (ids, _) in pod.held["main"].items():
                assert set(ids) <= set(self.desk.kubelet.healthy(resource))

    @rule()
    def crash(self):
        self.desk.start()

    @invariant()
    def a_whole_gpu_has_one_holder(self):
        holders = defaultdict(list)
        for pod in self.pods:
            for index in gpus_of(pod) if pod.env else ():
                holders[index].append(WHOLE in pod.held["main"])
        assert all(len(kinds) == 1 or not any(kinds) for kinds in holders.values())


TestPool = PoolMachine.TestCase
TestPool.settings = settings(max_examples=40, stateful_step_count=30)
