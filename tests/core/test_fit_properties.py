"""The fit rule and the link search against exhaustive ones, written apart from them."""

from itertools import combinations, product

from hypothesis import given, settings
from hypothesis import strategies as st

from nearfit.model import concurrency
from nearfit.model.allocation import Allocation
from nearfit.model.state import NodeState
from nearfit.placement.fit import place
from nearfit.placement.links import best_set, set_score
from tests.support.node import GIB
from tests.support.values import ask, machine, request

nodes = st.sampled_from([0, 1, 8])
machines = st.builds(
    machine,
    st.lists(st.tuples(st.sampled_from([4, 6, 8]), nodes), min_size=1, max_size=4),
    st.fixed_dictionaries({node: st.integers(1, 8) for node in (0, 1, 8)}),
)


@st.composite
def demands(draw):
    names = "abc"[: draw(st.integers(1, 3))]
    amounts = (st.integers(1, 5), st.sampled_from([0, 0, 40, 60, 100]), st.integers(1, 2), st.integers(0, 4))
    kinds = {name: draw(st.sampled_from(["app", "init", "sidecar"])) for name in names}
    order = concurrency.from_spec(
        [(n, kind == "sidecar") for n, kind in kinds.items() if kind != "app"],
        [n for n, kind in kinds.items() if kind == "app"],
    )
    return request(
        *(ask(*map(draw, amounts), name=name) for name in names),
        concurrency_groups=order,
        numa=draw(st.sampled_from(["required", "preferred"])),
        policy=draw(st.sampled_from(["pack", "spread"])),
    )


def is_valid(state, wanted, choice):
    for gpu, phase in product(state.machine.gpus, wanted.concurrency_groups):
        mine = [a for a in wanted.containers if a.container in phase and gpu.uuid in choice[a.container]]
        load = state.load(gpu.uuid)
        alone = load.exclusive or any(a.percent == 100 for a in mine)
        if (
            load.memory + sum(a.gpu_memory for a in mine) > gpu.allocatable
            or load.percent + sum(a.percent for a in mine) > 100
            or (alone and load.tenants + len(mine) > 1)
        ):
            return False
    free, need = state.numa_free, wanted.host_memory
    local_nodes = [state.machine.gpu[uuid].numa for uuid in set().union(*choice.values())]
    halves = all(
        2 * free[local_node] * len(local_nodes) >= need * local_nodes.count(local_node)
        for local_node in local_nodes
    )
    if halves and sum(free[local_node] for local_node in set(local_nodes)) >= need:
        return True
    return wanted.options.numa_policy == "preferred" and sum(s for s in free.values() if s >= GIB) >= need


@settings(max_examples=400)
@given(machines, st.lists(demands(), min_size=1, max_size=5))
def test_a_pod_is_placed_exactly_when_some_placement_exists(on, arrivals):
    state = NodeState(on)
    for number, wanted in enumerate(arrivals):
        every = product(*(combinations(on.gpu, a.gpus) for a in wanted.containers))
        names = [a.container for a in wanted.containers]
        possible = any(is_valid(state, wanted, dict(zip(names, sets, strict=True))) for sets in every)

        allocation = place(state, wanted)

        assert isinstance(allocation, Allocation) == possible
        if possible:
            assert is_valid(state, wanted, {held.container: held.gpus for held in allocation.devices})
            assert sum(allocation.numa.values()) == wanted.host_memory
            assert all(size <= state.numa_free[node] for node, size in allocation.numa.items())
            if wanted.host_memory and wanted.options.numa_policy == "required":
                assert set(allocation.numa) == {on.gpu[uuid].numa for uuid in allocation.loads}
            state = state.with_allocation(
                Allocation(str(number), allocation.devices, allocation.numa, allocation.concurrency_groups)
            )


@settings(max_examples=300)
@given(st.data(), st.integers(2, 9))
def test_the_best_linked_set_is_as_good_as_exhaustive_search_finds(data, count):
    scores = {pair: data.draw(st.sampled_from([10, 10, 20, 450])) for pair in combinations(range(count), 2)}
    links, gpus = machine(links=scores).links, [f"GPU-{i}" for i in range(count)]
    size = data.draw(st.integers(1, count))
    required = data.draw(st.lists(st.sampled_from(gpus), unique=True, max_size=min(2, size)))

    chosen = best_set(links, gpus, size, required)

    assert len(set(chosen)) == size and set(required) <= set(chosen)
    allowed = (found for found in combinations(gpus, size) if set(required) <= set(found))
    assert set_score(links, chosen) == max(set_score(links, found) for found in allowed)


@given(st.dictionaries(st.sampled_from("abcdef"), st.frozensets(st.integers(0, 6), min_size=1), min_size=1))
def test_any_containers_that_share_no_id_are_in_some_phase_together(ids):
    found = concurrency.from_shared_ids(ids)
    for size in range(1, len(ids) + 1):
        for group in combinations(ids, size):
            can_overlap = all(ids[a].isdisjoint(ids[b]) for a, b in combinations(group, 2))
            assert any(set(group) <= phase for phase in found) == can_overlap
