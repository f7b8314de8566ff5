"""Killing the plugin, and what must hold however it died."""

import re
from collections import Counter
from pathlib import Path

from nearfit.model.allocation import SLICES
from nearfit.node.manager.store import read_state
from tests.support.node import GIB


def crash_env(order):
    return {"PYTHONPATH": str(Path(__file__).with_name("crash")), "CRASH_FILE": str(order)}


def killed_at(node):
    return re.sub(r"pod-[0-9a-f-]+", "pod", re.search("killed at: (.*)", node.log.read_text())[1])


def assert_sound(state_dir, running, gib=79):
    """`running` has the variables of each running container by pod UID. The plugin is dead."""
    state, booked = read_state(Path(state_dir)), Counter()
    assert not list(state.overcommitments())
    for uid, env in running.items():
        gpu, size = env["NVIDIA_VISIBLE_DEVICES"], int(env["NEARFIT_GPU_MEMORY_BYTES"])
        assert [(held.gpus, held.memory) for held in state.of(SLICES)[uid].devices] == [((gpu,), size)]
        booked[gpu] += size
    assert max(booked.values(), default=0) <= gib * GIB
