"""How soon the kubelet has the device lists that an allocation changed."""

import statistics
import time

from hack.bench.calls import empty
from hack.bench.common import at_most, eight_gpus, in_turns, machine
from tests.support.node import MEMORY, PERCENT, WHOLE

ROUNDS = 15
IDLE = {WHOLE: 8, MEMORY: 632, PERCENT: 800}
CASES = {
    "a GPU's first slice": ({MEMORY: 19}, {WHOLE: 7}),
    "a percent alone": ({PERCENT: 25}, {WHOLE: 7, MEMORY: 613}),
    "a whole GPU": ({WHOLE: 1}, {MEMORY: 553, PERCENT: 700}),
}


def _since_the_commit(rig, counts):
    """From the checkpoint's last write, before its syncs, until the kubelet has read every list."""
    healthy = rig.kubelet.healthy
    assert rig.kubelet.wait_until(lambda: all(len(healthy(name)) == n for name, n in counts.items()))
    return time.time() - (rig.host.state / "checkpoint.json").stat().st_mtime


def run(library):
    print("From a commit to the changed device lists, on 8 GPUs")
    met = []
    with machine(library, eight_gpus()) as rig:
        rig.start(sample_interval="1s")
        for name, (limits, counts) in CASES.items():
            rows = []
            for _ in range(ROUNDS):
                pod = rig.run("pod", limits)
                taken = _since_the_commit(rig, counts)
                rig.kubelet.delete(pod)
                rows.append((taken, _since_the_commit(rig, IDLE), *in_turns(20, empty(rig, MEMORY))))
            taken, released, nothing = map(statistics.median, zip(*rows, strict=True))
            met.append(at_most(f"{name} / an empty call", taken, nothing, 50))
            met.append(at_most("its release / an empty call", released, nothing, 50))
    return met
