"""How long the kubelet is without the plugin when a standby takes over, against a cold start."""

import compileall
import signal
import statistics
import time

import nearfit
from hack.bench.common import add_pod, at_most, for_the_record, with_api
from tests.support.node import COUNT, HOST, MEMORY, PERCENT
from tests.support.waiting import eventually

ROUNDS = 9
PODS = 32
RESOURCES = (MEMORY, PERCENT, COUNT, HOST)


def until_registered(kubelet, since):
    """The seconds from `since()` until every resource has a device list from a new connection."""
    old = dict(kubelet.plugins)
    began = since()
    assert kubelet.wait_until(
        lambda: (
            all(
                kubelet.plugins.get(name) is not old.get(name) and kubelet.is_served(name)
                for name in {*RESOURCES, *old}
            )
            and all(map(kubelet.healthy, RESOURCES))
        )
    )
    return time.perf_counter() - began


def measure(rig, api):
    """One cold start, and then one handover from that process."""

    def launch():
        began = time.perf_counter()
        rig.launch(api.env, api_server="auto", sample_interval="1s", standby=True)
        return began

    def terminate():
        # The old process unregisters a little later, so this overstates the gap.
        old.child.send_signal(signal.SIGTERM)
        return time.perf_counter()

    cold = until_registered(rig.kubelet, launch)
    old = rig.node
    eventually(old.is_ready)
    launch()
    eventually(rig.node.is_ready)
    gap = until_registered(rig.kubelet, terminate)
    assert old.child.wait() == 0
    return cold, gap


def compare(rig, api):
    rows = []
    for _ in range(ROUNDS):
        rig.node.kill(signal.SIGTERM)
        rows.append(measure(rig, api))
    cold, gap = map(statistics.median, zip(*rows, strict=True))
    met = at_most("SIGTERM to the standby registered / a cold start", gap, cold, 0.5)
    for_the_record("the slowest handover / a cold start", max(gap for _, gap in rows), cold)
    return met


def run(library):
    compileall.compile_dir(nearfit.__path__[0], quiet=1)
    with with_api(library) as (rig, api):
        rig.start(api.env, api_server="auto", sample_interval="1s")
        print("A handover with 8 GPUs, an API server and no pods")
        met = [compare(rig, api)]
        eventually(rig.node.is_ready)
        for number in range(PODS):
            add_pod(rig, api, f"pod-{number}", {MEMORY: 5, PERCENT: 5, HOST: 1})
        print(f"With {PODS} pods")
        met.append(compare(rig, api))
    return met
