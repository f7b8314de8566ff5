"""Gangs under random orders of events, with the dispatcher and its planners killed at any point."""

import itertools
import random

import pytest

from nearfit.scheduler.queue.workload import State
from tests.support.scheduling import node
from tests.support.world import World, gated, pod_group


def arrivals(chance, world, preempting):
    """Each gang fits the empty cluster, and few fit together."""
    steps, sizes = [], {}
    for name in ("g0", "g1", "g2", "g3")[: chance.randint(2, 4)]:
        sizes[name], gib = chance.randint(2, 4), chance.choice([3, 5, 8])
        fields = {"gate": chance.random() < 0.6, "priority": chance.randint(0, 2) * preempting, "gang": name}
        members = [
            gated(f"{name}-{n}", gib * (n > 0 or chance.random() < 0.7), cpu=1, **fields)
            for n in range(sizes[name])
        ]
        steps += [lambda new=new: world.add(new) for new in members]
        steps.append(lambda name=name: world.set_group(name, pod_group(name, sizes[name], 10)))
        if chance.random() < 0.3:
            world.barred |= {(new.uid, "c") for new in members}
    singles = [
        gated(f"s{n}", chance.randint(1, 8), gate=chance.random() < 0.7) for n in range(chance.randint(0, 3))
    ]
    steps += [lambda new=new: world.add(new) for new in singles]
    chance.shuffle(steps)
    return steps, sizes


def stir(chance, world, steps, deletes):
    def tick():
        world.now += chance.choice([0.1, 0.1, 1, 4])

    def kill_midway():
        world.write(chance.randrange(9))
        if world.requests and chance.random() < 0.15:
            world.restart()

    def delete_waiting():
        # The pod's controller creates a replacement.
        if waiting := [found for found in world.pods.values() if not found.node and found.gang]:
            gone = chance.choice(waiting)
            world.delete(gone.uid)
            steps.append(
                lambda: world.add(
                    gated(f"{gone.uid}+", gone.total("nearfit.io/gpu-memory-gib"), gang=gone.gang.name)
                )
            )
            deleted.add(gone.gang.name)

    deleted = set()
    acts = {
        lambda: steps and steps.pop()(): 8,
        world.deliver: 30,
        world.dispatch: 12,
        kill_midway: 25,
        world.answer_tickets: 4,
        lambda: world.call_filter(chance.randrange(9)): 12,
        lambda: world.call_bind(chance.randrange(9)): 12,
        tick: 2,
        world.restart: 0.3,
        lambda: world.live_planners.symmetric_difference_update({chance.choice("pq")}): 0.7,
        delete_waiting: 0.4 * deletes,
    }
    for act in chance.choices(list(acts), list(acts.values()), k=500):
        act()
    while steps:
        steps.pop()()
    return deleted


@pytest.mark.parametrize("seed", [*range(120), 156, 853])
def test_no_pod_is_lost_no_gang_stays_partial_and_every_one_gets_its_turn(seed):
    chance = random.Random(seed)
    world = World(node("a", [8, 8]), node("b", [8, 8]), node("c", [8]))
    preempting, deletes = seed % 3 == 1, seed % 3 == 2
    steps, sizes = arrivals(chance, world, preempting)

    deleted = stir(chance, world, steps, deletes)

    for _ in range(12):
        world.settle(40, step=2)
        running = world.bound()
        assert all(workload.state is not State.BINDING for workload in world.manager.workloads.values())
        for name, size in sizes.items():
            # A gang that lost a pod just as it was bound may have to wait for capacity for the replacement.
            assert len(world.bound(name)) in (0, size) or name in deleted
        world.delete(
            *(uid for uid in running if uid[:2] not in deleted or len(world.bound(uid[:2])) == sizes[uid[:2]])
        )
        if not world.pods:
            break
    victims = {uid[:2] for uid in world.evicted}
    assert preempting or victims <= deleted
    assert not [uid for uid in world.pods if uid[:2] not in victims & deleted]
    assert_nothing_is_left(world)


def assert_nothing_is_left(world):
    world.delete(*world.pods)
    world.settle(1)
    manager = world.manager
    assert not (
        world.cache.reservations
        or world.cache.nominations
        or manager.workloads
        or len(manager.queue)
        or manager.with_deadline
    )


@pytest.mark.parametrize("seed", range(40))
def test_with_spare_members_and_running_pods_that_end_nothing_is_oversold_or_leaked(seed):
    """The fake API server fails the test at any binding that oversells."""
    chance = random.Random(seed)
    world = World(node("a", [8, 8]), node("b", [8, 8]), node("c", [8]), reserve_after=seed % 2 * 30)
    steps, sizes = arrivals(chance, world, preempting=seed % 3 == 0)
    for name, number in itertools.product(sizes, range(3)):
        spare = gated(f"{name}-spare-{number}", 4, gang=name, gate=number % 2)
        steps[:0] = [lambda: world.delete(*list(world.bound())[-1:]), lambda new=spare: world.add(new)]

    stir(chance, world, steps, deletes=True)

    world.settle(100, step=4)
    assert world.started
    assert_nothing_is_left(world)
