"""Random admissions, releases, crashes and reloads, judged by what the containers were told."""

import os
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from nearfit.model.allocation import SLICES
from nearfit.model.errors import NearfitError
from nearfit.node.manager.store import read_state
from tests.support.node import COUNT, GIB, HOST, MEMORY, PERCENT
from tests.support.rigs import Desk
from tests.support.standin import uuid

GPUS = [(16, 0), (16, 0), (10, 1)]
HOST_GIB = 12


class Crash(BaseException):
    pass


@st.composite
def limits(draw):
    count = draw(st.sampled_from([1, 1, 1, 2]))
    amounts = {
        MEMORY: draw(st.integers(1, 9)) * count,
        PERCENT: draw(st.sampled_from([0, 0, 30, 60, 100])) * count,
        COUNT: count,
        HOST: draw(st.integers(0, 5)),
    }
    return {resource: amount for resource, amount in amounts.items() if amount}


class NodeMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.directory = tempfile.TemporaryDirectory()
        self.desk = Desk(Path(self.directory.name))
        self.desk.gpus(*GPUS)
        self.desk.numa((0, HOST_GIB + 1, "0", [10, 21]), (1, HOST_GIB + 1, "1", [21, 10]))
        self.desk.start()
        self.told = {}

    def teardown(self):
        self.desk.stop()
        self.directory.cleanup()

    def pick(self, number):
        pods = list(self.desk.kubelet.pods.values())
        return pods[number % len(pods)]

    def start(self, pod):
        try:
            self.desk.kubelet.start_containers(pod)
        except NearfitError:
            return
        assert self.told.setdefault(pod.uid, dict(pod.env)) == pod.env

    @rule(apps=st.lists(limits(), min_size=1, max_size=2), init=st.none() | limits(), step=st.integers(0, 12))
    def admit(self, apps, init, step):
        """At some steps the process dies or the disk fails, before or after the write takes effect."""
        try:
            pod = self.desk.kubelet.admit("p", dict(zip("xy", apps, strict=False)), init and {"init": init})
        except (NearfitError, KeyError):
            return
        if step >= 6:
            self.start(pod)
            return
        failure = Crash() if step % 2 else OSError(5, "Input/output error")
        where, effects = [("fsync", [failure]), ("fsync", [None, failure]), ("replace", None)][step // 2]
        replace = os.replace

        def fail_at_the_spec(source, target):
            if "nearfit-pod" in str(target):
                raise failure
            replace(source, target)

        try:
            with mock.patch.object(os, where, side_effect=effects or fail_at_the_spec):
                self.start(pod)
        except Crash:
            self.desk.start()

    @precondition(lambda self: self.desk.kubelet.pods)
    @rule(number=st.integers(0, 9))
    def retry_or_restart(self, number):
        self.start(self.pick(number))

    @precondition(lambda self: self.desk.kubelet.pods)
    @rule(number=st.integers(0, 9))
    def release(self, number):
        pod = self.pick(number)
        self.desk.kubelet.delete(pod)
        self.told.pop(pod.uid, None)

    @rule()
    def reconcile(self):
        self.desk.tick(5)
        state = self.desk.state
        # A pod that ended just before a reboot is still in the kubelet's checkpoint, and so is awaited.
        if awaited := state.of(SLICES).keys() - self.desk.kubelet.pods.keys():
            assert all(state.of(SLICES)[pod].boot_id != state.boot_id for pod in awaited)
            self.desk.tick(300)
        assert self.desk.state.of(SLICES).keys() <= self.desk.kubelet.pods.keys()
        assert read_state(self.desk.host.state).of(SLICES) == self.desk.state.of(SLICES)

    @rule(damaged=st.booleans())
    def crash_and_reload(self, damaged):
        if damaged:
            (self.desk.host.state / "checkpoint.json").write_text("{")
        self.desk.start()

    @rule(backwards=st.booleans())
    def reboot(self, backwards):
        self.desk.reboot()
        self.desk.start()
        for pod in list(self.desk.kubelet.pods.values())[:: -1 if backwards else 1]:
            self.desk.host.add_pod(pod.uid, pod.name, pod.memory_limit)
            self.start(pod)

    @invariant()
    def nothing_is_oversold(self):
        for index, (gib, _) in enumerate(GPUS):
            memory = percent = 0
            tenants = []
            for pod in self.told.values():
                here = {
                    name: env for name, env in pod.items() if uuid(index) in env["NVIDIA_VISIBLE_DEVICES"]
                }
                stages = [[here[name] for name in names if name in here] for names in (["init"], "xy")]
                memory += max(sum(int(env["NEARFIT_GPU_MEMORY_BYTES"]) for env in s) for s in stages)
                percent += max(sum(int(env["NEARFIT_GPU_PERCENT"]) for env in s) for s in stages)
                tenants += [here.values()] if here else []
            assert memory <= gib * GIB and percent <= 100
            if any(env["NEARFIT_GPU_PERCENT"] == "100" for envs in tenants for env in envs):
                assert len(tenants) == 1
        pinned = Counter()
        for pod in self.told.values():
            env = pod["x"]
            sizes = filter(None, env.get("NEARFIT_NUMA_MEMORY_BYTES", "").split(","))
            pinned.update(dict(zip(env["NEARFIT_NUMA_NODES"].split(","), map(int, sizes), strict=False)))
        assert all(size <= HOST_GIB * GIB for size in pinned.values())

    @invariant()
    def no_grant_is_lost(self):
        for state in (self.desk.state, read_state(self.desk.host.state)):
            for pod, envs in self.told.items():
                assert {
                    held.container: (",".join(held.gpus), held.memory)
                    for held in state.of(SLICES)[pod].devices
                } == {
                    name: (env["NVIDIA_VISIBLE_DEVICES"], int(env["NEARFIT_GPU_MEMORY_BYTES"]))
                    for name, env in envs.items()
                }


TestLedger = NodeMachine.TestCase
TestLedger.settings = settings(max_examples=80, stateful_step_count=30)
