"""Bringing the books back in line with the pods after a lost checkpoint or a reboot."""

import logging
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from nearfit.host.cgroup_names import container_of
from nearfit.host.pod_logs import read_names
from nearfit.model.state import Books, PodGrant
from nearfit.model.units import PodUid
from nearfit.node.frontends.deviceplugin.slice_specs import Specs
from nearfit.node.manager.pod_snapshot import Sighting

log = logging.getLogger(__name__)


def adopt_specs(books: Books, sighting: Sighting, specs: Specs) -> Books:
    """A live pod with a spec may be running on it, whatever the checkpoint says."""
    for pod in sorted(specs.pods() - books.pods.keys()):
        if sighting.has_ended(pod):
            continue
        if grant := specs.read(pod, sighting.claims(pod)):
            log.info("rebuilt the grant of pod %s from its CDI spec", pod)
            books = books.with_grant(replace(grant, boot_id=sighting.boot_id))
        else:
            books = replace(books, unaccounted=books.unaccounted | {pod})
    return books


def suspect_the_rest(books: Books, sighting: Sighting) -> Books:
    """With no checkpoint, a live pod that has our IDs and no spec may be running on any GPU."""
    suspects = {
        pod
        for pod in sighting.cgroups
        if pod not in books.pods and any(claim.is_counted for claim in sighting.claims(pod).values())
    }
    return replace(books, unaccounted=books.unaccounted | suspects) if suspects else books


def clear_suspects(
    books: Books, sighting: Sighting, log_root: Path, starting: Collection[tuple[PodUid, str]]
) -> Books:
    """A pod with none of our containers running can safely be placed anew."""
    if not books.unaccounted:
        return books
    names = read_names(log_root)

    def may_be_running(pod: PodUid) -> bool:
        claims = sighting.claims(pod)
        ours = {name for name, claim in claims.items() if claim.is_counted and (pod, name) not in starting}
        if not ours:
            return not claims
        if pod not in names.pods and all(pod != other for other, _ in starting):
            return True
        running = sighting.cgroups[pod].running()
        known = [names.container(container_of(name), pod) for name in running]
        # The sandbox has no name. CRI-O may run without one, so there nothing is taken for it.
        sandboxes = 0 if any(name.startswith("crio") for name in running) else 1
        return known.count(None) > sandboxes or any(name in ours for _, name in filter(None, known))

    remaining = frozenset(filter(may_be_running, books.unaccounted))
    return books if remaining == books.unaccounted else replace(books, unaccounted=remaining)


def welcome_back(books: Books, sighting: Sighting) -> Books:
    """A pod that returns after a reboot keeps its grant, unless that hardware did not return."""
    for pod, grant in books.pods.items():
        if grant.boot_id != sighting.boot_id and pod in sighting.cgroups:
            if _hardware_is_gone(books, grant):
                log.info("pod %s lost its GPU or NUMA node in the reboot, and will be placed anew", pod)
                books = books.without([pod])
            elif books.machine.lists(grant.loads):
                books = books.with_grant(replace(grant, boot_id=sighting.boot_id))
    return books


def _hardware_is_gone(books: Books, grant: PodGrant) -> bool:
    machine = books.machine
    return any(machine.gpu[uuid].fault for uuid in grant.loads if uuid in machine.gpu) or not all(
        node in machine.node and machine.node[node].has_host_memory for node in grant.numa
    )
