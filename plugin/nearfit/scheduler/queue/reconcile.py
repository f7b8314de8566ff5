"""Derives each workload's state from its pods and its PodGroup, so that a new leader finds the same state."""

from nearfit.model import names
from nearfit.model.errors import quote
from nearfit.model.units import PodUid
from nearfit.scheduler.framework.pods import GangName, Pod
from nearfit.scheduler.queue.bind_marker import unbound_marked
from nearfit.scheduler.queue.effects import Evict, Unmark
from nearfit.scheduler.queue.manager import QueueManager
from nearfit.scheduler.queue.workload import Key, State, Workload

_EVICT_AGAIN_SECONDS, _MOST_EVICTION_ATTEMPTS = 5, 4


def reconcile(manager: QueueManager, key: Key) -> None:
    if isinstance(key, GangName):
        _reconcile_gang(manager, key)
    else:
        _reconcile_pod(manager, key)


def _other_gates(pod: Pod) -> list[str]:
    return [gate for gate in pod.gates if gate != names.GATE]


def _reconcile_pod(manager: QueueManager, uid: PodUid) -> None:
    pod, workload = manager.cache.pods.get(uid), manager.workloads.get(uid)
    is_late = workload is not None and manager.now >= workload.deadline
    if not pod or pod.node or pod.terminating or manager.cache.gangs.waits_for_gang(pod):
        manager.drop(uid)
    elif names.GATE not in pod.gates:
        if not workload or workload.state is not State.RESERVED or pod.is_unschedulable or is_late:
            manager.drop(uid)
    elif pod.scheduler in manager.options.schedulers:
        workload = manager.workload(uid)
        if workload.state in (State.RESERVED, State.BINDING) and is_late:
            manager.move(workload, State.PENDING)
        workload.waiting = [pod]
        if gates := _other_gates(pod):
            manager.move(
                workload,
                State.PENDING,
                "WaitingForGate",
                f"the pod also has the scheduling gate {quote(gates[0])}",
            )
        else:
            _enqueue(manager, workload, 1)


def _enqueue(manager: QueueManager, workload: Workload, count: int) -> None:
    if workload.state in (State.RESERVED, State.BINDING) or (
        workload.state is State.BACKOFF and manager.now < workload.deadline
    ):
        return
    pods = workload.waiting[:count]
    is_same = [(pod.uid, pod.shape) for pod in pods] == [(pod.uid, pod.shape) for pod in workload.pods]
    if not is_same:
        manager.clear_nominations(workload)
    manager.select_pods(workload, pods)
    if not is_same or workload.state not in (State.QUEUED, State.DISPATCHED):
        manager.move(workload, State.QUEUED)
    elif workload.state is State.QUEUED and workload.gang:
        # The gang may have new members to choose from, so it is tried again.
        manager.move(workload, State.QUEUED, workload.reason, workload.message)


def _reconcile_gang(manager: QueueManager, gang: GangName) -> None:
    cache, members = manager.cache, manager.cache.gangs.of(gang)
    manager.mark_status_changed(gang)
    marked = [pod for pod in members if pod.node and pod.annotations.get(names.ENDING) == pod.uid]
    if not marked and not any(pod.scheduler in manager.options.schedulers for pod in members):
        manager.drop(gang)
        return
    workload = manager.workload(gang)
    workload.pod_group, binding = manager.pod_group(workload), workload.binding
    if workload.state is State.BINDING:
        return

    binding.forget_assumed(unless_in=cache.reservations)
    bound = [pod for pod in members if pod.node or pod.uid in binding.assumed]
    unbound = [pod for pod in members if not pod.node and pod.uid not in binding.assumed]
    workload.waiting = sorted(
        (pod for pod in unbound if pod.scheduler in manager.options.schedulers and not _other_gates(pod)),
        key=lambda pod: (pod.created, pod.name),
    )
    missing = cache.gangs.missing_members(gang, binding.assumed)
    if missing == 0:
        binding.set_partial(None)
    is_overdue = missing != 0 and _note_partial_binding(manager, workload, bound, unbound)
    was_complete, workload.is_complete = workload.is_complete, cache.gangs.missing_members(gang) == 0
    if workload.state is not State.EVICTING:
        workload.eviction_attempts = 0

    if (
        marked
        and workload.eviction_attempts >= _MOST_EVICTION_ATTEMPTS
        and (missing == 0 or binding.is_partial)
    ):
        # The evictions are being refused, and the gang can still run with all its members.
        manager.emit(*map(Unmark, marked))
        binding.set_partial(None if missing == 0 else manager.now)
        manager.move(workload, State.PENDING)
    elif marked or is_overdue:
        _evict(manager, workload, bound, marked)
    elif missing == 0 or not unbound:
        _check_members(manager, workload)
        workload.retries.note_success()
        if workload.state is not State.RUNNING:
            # Its spare members can be scheduled from here on, so the requeuer must look at them.
            cache.changed.update(pod.node for pod in bound)
        manager.move(workload, State.RUNNING)
    else:
        _check_members(manager, workload)
        if blocker := _blocker(manager, gang, missing, len(workload.waiting), len(unbound)):
            workload.waiting = workload.waiting or unbound
            manager.move(workload, State.PENDING, *blocker)
        else:
            _enqueue(manager, workload, missing or 0)

    # While the gang is complete, each member beyond the minimum is a workload of its own.
    for pod in unbound if was_complete != workload.is_complete else ():
        if names.GATE in pod.gates:
            _reconcile_pod(manager, pod.uid)


def _blocker(
    manager: QueueManager, gang: GangName, missing_members: int | None, ready: int, unbound: int
) -> tuple[str, str] | None:
    group = manager.cache.gangs.groups.get(gang)
    if group is None:
        return (
            "PodGroupMissing",
            f"the PodGroup {quote(gang.name)} does not exist. Create it, or remove the label.",
        )
    if missing_members is None:
        return "PodGroupInvalid", group.error
    if ready >= missing_members:
        return None
    held = f"; {unbound - ready} more have another gate or scheduler" if unbound > ready else ""
    have = group.min_member - missing_members + ready
    return "WaitingForMembers", f"{have} of the {group.min_member} pods that minMember asks for exist{held}"


def _check_members(manager: QueueManager, workload: Workload) -> None:
    """Ends the gang's attempt as soon as one of its pods has been deleted."""
    assert workload.gang
    members = manager.cache.gangs[workload.gang].pods
    if workload.state in (State.PENDING, State.RUNNING, State.EVICTING):
        return
    if gone := [
        pod for pod in workload.pods if pod.uid not in members and pod.uid not in workload.binding.assumed
    ]:
        message = f"the member {quote(gone[0].name)} was deleted before the gang had started"
        manager.record_event(workload, "MemberDeleted", message)
        manager.move(workload, State.PENDING, "MemberDeleted", message)


def _note_partial_binding(
    manager: QueueManager, workload: Workload, bound: list[Pod], unbound: list[Pod]
) -> bool:
    """Returns whether the gang has been partially bound for too long.

    A gang that was complete and then lost a pod does not count, since its controller replaces the pod.
    """
    binding = workload.binding
    if not bound and workload.state is not State.RESERVED:
        binding.set_partial(None)
    elif not binding.is_partial and unbound_marked(bound, unbound):
        manager.mark_partially_bound(workload)
    since = binding.partially_bound_since
    return bool(bound) and since is not None and manager.now >= since + 2 * manager.timeout(workload)


def _evict(manager: QueueManager, workload: Workload, bound: list[Pod], marked: list[Pod]) -> None:
    if workload.state is State.EVICTING and manager.now < workload.deadline:
        return
    workload.eviction_attempts += 1
    if workload.binding.is_partial:
        reason, cause = "RolledBack", "the rest could not be bound"
    else:
        reason, cause = "GangEnded", "the gang cannot keep its minMember pods"
    message = f"the gang's bound pods are being evicted, because {cause}"
    # If the gang is already marked, the process that marked it is most likely still evicting it.
    if not marked or workload.state is State.EVICTING:
        manager.emit(Evict(bound, marked[:1] or bound[:1], reason, message))
    if not marked and workload.state is not State.EVICTING:
        manager.record_event(workload, reason, message)
    manager.move(workload, State.EVICTING, reason, message, _EVICT_AGAIN_SECONDS)
