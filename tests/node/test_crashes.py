"""The real process, killed or given a damaged checkpoint. tests/cluster does it on the real kubelet."""

import contextlib
import itertools
import random
import signal
import threading

import grpc
import pytest

from nearfit.simulation.kubelet import NotStarted
from tests.support.crashes import assert_sound, crash_env, killed_at
from tests.support.node import HOST, MEMORY
from tests.support.rigs import gpus_of


def running(rig):
    return {pod.uid: pod.env["main"] for pod in rig.kubelet.pods.values() if pod.env}


def test_a_kill_at_any_step_of_a_placement_loses_nothing(rig, tmp_path):
    order, steps = tmp_path / "order", []
    rig.start(crash_env(order))
    steady = rig.run("steady", {MEMORY: 50, HOST: 1})
    for number in itertools.count(1):
        order.write_text(str(number))
        pod = rig.kubelet.admit(f"pod-{number}", {"main": {MEMORY: 50, HOST: 1}})
        with contextlib.suppress(NotStarted):
            rig.kubelet.start_containers(pod)
            break
        assert rig.node.child.wait(20) == -signal.SIGKILL
        steps.append(killed_at(rig.node))
        assert_sound(rig.host.state, running(rig))
        order.unlink()

        rig.start(crash_env(order))
        rig.kubelet.start_containers(pod)

        assert (gpus_of(steady), rig.mems(steady), gpus_of(pod), rig.mems(pod)) == ([0], "0", [1], "1")
        assert {allocation["pod"] for allocation in rig.node.status()["grants"]} == {"steady", pod.name}
        rig.kubelet.delete(pod)
    assert {"fsync", "renamed checkpoint.json", "open cpuset.mems", "renamed nearfit-pod.json"} <= set(steps)


def test_random_kills_under_churn_lose_and_oversell_nothing(rig):
    chance, started = random.Random(4), set()
    for _ in range(25):
        node = rig.start()
        killer = threading.Timer(chance.uniform(0.02, 0.25), node.kill)
        killer.start()
        while killer.is_alive():
            pods = list(rig.kubelet.pods.values())
            with contextlib.suppress(NotStarted, grpc.RpcError):
                if len(pods) > 4:
                    rig.kubelet.delete(chance.choice(pods))
                elif waiting := [pod for pod in pods if not pod.env and chance.random() < 0.3]:
                    rig.kubelet.start_containers(waiting[0])
                else:
                    rig.run("churn", {MEMORY: chance.choice([10, 25, 30]), HOST: 2})
        assert_sound(rig.host.state, running(rig))
        started |= running(rig).keys()
    assert len(started) > 25


DAMAGE = {
    "cut": lambda content: content[: len(content) // 2],
    "flipped": lambda content: content.replace(b'"percent":0', b'"percent":1', 1),
    "empty": lambda content: b"",
    "missing": lambda content: None,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_it_starts_on_a_damaged_checkpoint_and_sells_nothing_twice(rig, damage):
    rig.start()
    pods = [rig.run(name, {MEMORY: 50, HOST: 1}) for name in "ab"]
    before, path = rig.node.status(), rig.host.state / "checkpoint.json"
    rig.node.kill()
    content = DAMAGE[damage](path.read_bytes())
    path.unlink() if content is None else path.write_bytes(content)

    after = rig.start().status()

    assert (after["gpus"], after["pins"]) == (before["gpus"], before["pins"])
    assert [aside.read_bytes() for aside in rig.host.state.glob("*.damaged-*")] == [content] * (
        damage != "missing"
    )
    with pytest.raises(NotStarted, match="the best has 29"):
        rig.run("c", {MEMORY: 50})
    rig.kubelet.start_containers(pods[1])
    assert gpus_of(pods[1]) == [1]
