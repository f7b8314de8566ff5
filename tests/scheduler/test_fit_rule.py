"""The filters over all nodes agree with the node's own fit rule."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from nearfit.model.allocation import WHOLE_GPUS, Allocation, DeviceShare
from nearfit.model.policies import POLICIES
from nearfit.placement.fit import place
from tests.support.node import HOST, MEMORY, PERCENT, WHOLE
from tests.support.scheduling import cache_of, cycle_for, node, pod, pooled

gpus = st.lists(st.tuples(st.sampled_from([4, 6, 8]), st.sampled_from([0, 1, None])), max_size=4)
machines = st.tuples(gpus, st.fixed_dictionaries({0: st.integers(0, 8), 1: st.integers(1, 8)}))
options = st.fixed_dictionaries(
    {},
    optional={
        "numa-policy": st.just("preferred"),
        "gpu-policy": st.just("spread"),
        "gpu-uuid": st.sampled_from(["GPU-0,GPU-2", "!GPU-1"]),
    },
)


@st.composite
def pods(draw):
    gib = draw(st.integers(0, 6))
    percent = draw(st.sampled_from([0, 0, 40, 60, 100])) if gib else 0
    new = pod(
        "",
        gib,
        percent,
        draw(st.sampled_from([1, 1, 2])),
        draw(st.integers(not gib, 5)),
        options=draw(options),
    )
    second = draw(st.sampled_from([None, None, {MEMORY: 3}, {HOST: 2}]))
    return replace(new, limits={**new.limits, "second": second}) if second else new


@settings(max_examples=300)
@given(
    st.lists(machines, min_size=1, max_size=3), st.lists(pods(), max_size=10), st.sampled_from(list(POLICIES))
)
def test_a_node_is_offered_exactly_when_it_would_place_the_pod_and_it_follows_the_plan(
    shapes, arrivals, policy
):
    cache = cache_of(*(node(str(n), some, numa=numa) for n, (some, numa) in enumerate(shapes)))
    for number, unnamed in enumerate(arrivals):
        cache.set_pod(new := replace(unnamed, uid=str(number)))
        table, tried = cache.table, cycle_for(cache, new, policy)
        state = [table.info(column).state for column in range(len(shapes))]
        fitting = {n for n, each in enumerate(state) if isinstance(place(each, new.request()), Allocation)}

        feasible = tried.filter(table.alive)
        choices = list(tried.choices(feasible))

        assert {column for column, _ in choices} == fitting
        assert not tried.is_exact or set(feasible.nonzero()[0]) == fitting
        assert all(tried.why(column).message for column in set(range(len(shapes))) - fitting)
        for column, allocation in choices:
            assert place(state[column], new.planned("", allocation).request()) == allocation
        if choices:
            cache.reserve(new, str(choices[0].column), choices[0].allocation, 1)


@st.composite
def pods_of_any_kind(draw):
    host = draw(st.sampled_from([0, 0, 3]))
    alone = {"percent": draw(st.sampled_from([10, 40, 60, 100])), "gpus": draw(st.sampled_from([1, 1, 2]))}
    whole = pod("", whole=draw(st.integers(1, 3)), host=host)
    beside = draw(st.sampled_from([{MEMORY: 3}, {PERCENT: 50}]))
    both = replace(whole, limits={**whole.limits, "second": beside})
    return draw(st.one_of(pods(), st.sampled_from([pod("", host=host, **alone), whole, both])))


def as_the_node_would(state, new):
    """The kubelet gives the planned whole GPUs, and the node then places the rest of the pod."""
    request = new.request()
    gpus = request.options.plan.gpus.get(WHOLE, ()) if request.options.plan else ()
    assert len(gpus) == new.whole_gpus and set(gpus) <= set(state.idle_gpus())
    whole = Allocation(new.uid, (DeviceShare.of_whole("main", gpus),), source=WHOLE_GPUS)
    state = state.with_allocation(whole) if gpus else state
    return place(state, replace(request, whole_gpus=gpus)) if new.needs_node_state else Allocation(new.uid)


@settings(max_examples=300)
@given(
    st.lists(machines.filter(lambda shape: shape[0]), min_size=1, max_size=3),
    st.lists(pods_of_any_kind(), max_size=10),
    st.sampled_from(list(POLICIES)),
)
def test_in_one_pool_the_filters_agree_with_the_fit_rule_for_pods_of_every_kind(shapes, arrivals, policy):
    cache = cache_of(*(pooled(str(n), some, numa=numa) for n, (some, numa) in enumerate(shapes)))
    for number, unnamed in enumerate(arrivals):
        cache.set_pod(new := replace(unnamed, uid=str(number)))
        table, tried = cache.table, cycle_for(cache, new, policy)
        infos = [table.info(column) for column in range(len(shapes))]
        fitting = {n for n, info in enumerate(infos) if isinstance(info.fit(new, new.request()), Allocation)}

        feasible = tried.filter(table.alive)
        choices = list(tried.choices(feasible))

        assert {column for column, _ in choices} == fitting
        assert not tried.is_exact or set(feasible.nonzero()[0]) == fitting
        assert all(tried.capacity(feasible)[column] and tried.if_empty()[column] for column in fitting)
        assert all(tried.why(column).message for column in set(range(len(shapes))) - fitting)
        if not new.needs_node_state:
            assert fitting == {
                n for n, info in enumerate(infos) if len(info.state.idle_gpus()) >= new.whole_gpus
            }
        for column, allocation in choices:
            placed = as_the_node_would(infos[column].state, new.planned("", allocation))
            assert (placed.loads, placed.numa) == (allocation.loads, allocation.numa)
        if choices:
            cache.reserve(new, str(choices[0].column), choices[0].allocation, 1)
            state = cache.info(str(choices[0].column)).state
            whole = [uuid for found in state.all_allocations() for uuid in found.whole_gpus]
            assert len(set(whole)) == len(whole) and state.sliced.keys().isdisjoint(whole)
