"""Bringing the books back in line with the pods after a lost checkpoint or a reboot."""

import logging
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from nearfit.host.cgroup_names import container_of
from nearfit.host.pod_logs import read_names
from nearfit.model.state import Allocation, NodeState
from nearfit.model.units import PodUid
from nearfit.node.frontends.deviceplugin.slice_specs import SliceSpecs
from nearfit.node.manager.pod_snapshot import PodSnapshot

log = logging.getLogger(__name__)


def adopt_specs(state: NodeState, snapshot: PodSnapshot, specs: SliceSpecs) -> NodeState:
    """A live pod with a spec may be running on it, whatever the checkpoint says."""
    for pod in sorted(specs.pods() - state.pods.keys()):
        if snapshot.has_ended(pod):
            continue
        if allocation := specs.read(pod, snapshot.claims(pod)):
            log.info("rebuilt the grant of pod %s from its CDI spec", pod)
            state = state.with_allocation(replace(allocation, boot_id=snapshot.boot_id))
        else:
            state = replace(state, unaccounted=state.unaccounted | {pod})
    return state


def suspect_the_rest(state: NodeState, snapshot: PodSnapshot) -> NodeState:
    """With no checkpoint, a live pod that has our IDs and no spec may be running on any GPU."""
    suspects = {
        pod
        for pod in snapshot.cgroups
        if pod not in state.pods and any(claim.is_counted for claim in snapshot.claims(pod).values())
    }
    return replace(state, unaccounted=state.unaccounted | suspects) if suspects else state


def clear_suspects(
    state: NodeState, snapshot: PodSnapshot, log_root: Path, starting: Collection[tuple[PodUid, str]]
) -> NodeState:
    """A pod with none of our containers running can safely be placed anew."""
    if not state.unaccounted:
        return state
    names = read_names(log_root)

    def may_be_running(pod: PodUid) -> bool:
        claims = snapshot.claims(pod)
        ours = {name for name, claim in claims.items() if claim.is_counted and (pod, name) not in starting}
        if not ours:
            return not claims
        if pod not in names.pods and all(pod != other for other, _ in starting):
            return True
        running = snapshot.cgroups[pod].running()
        known = [names.container(container_of(name), pod) for name in running]
        # The sandbox has no name. CRI-O may run without one, so there nothing is taken for it.
        sandboxes = 0 if any(name.startswith("crio") for name in running) else 1
        return known.count(None) > sandboxes or any(name in ours for _, name in filter(None, known))

    remaining = frozenset(filter(may_be_running, state.unaccounted))
    return state if remaining == state.unaccounted else replace(state, unaccounted=remaining)


def welcome_back(state: NodeState, snapshot: PodSnapshot) -> NodeState:
    """A pod that returns after a reboot keeps its grant, unless that hardware did not return."""
    for pod, allocation in state.pods.items():
        if allocation.boot_id != snapshot.boot_id and pod in snapshot.cgroups:
            if _hardware_is_gone(state, allocation):
                log.info("pod %s lost its GPU or NUMA node in the reboot, and will be placed anew", pod)
                state = state.without([pod])
            elif state.machine.lists(allocation.loads):
                state = state.with_allocation(replace(allocation, boot_id=snapshot.boot_id))
    return state


def _hardware_is_gone(state: NodeState, allocation: Allocation) -> bool:
    machine = state.machine
    return any(machine.gpu[uuid].fault for uuid in allocation.loads if uuid in machine.gpu) or not all(
        node in machine.node and machine.node[node].has_host_memory for node in allocation.numa
    )
