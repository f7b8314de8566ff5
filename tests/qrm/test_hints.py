"""The pruned search for hints, against a walk over every set."""

from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nearfit.model.machine import Machine, NumaNode
from nearfit.model.qrm import Entry, Level, Role
from nearfit.model.state import NodeState
from nearfit.placement.qrm.hints import hints
from nearfit.placement.qrm.request import NoRoom, Request
from nearfit.placement.qrm.subsets import MOST_HINTS
from tests.support.values import with_qrm


def ask(sizes, per_socket, charges, need, *, exclusive=True):
    nodes = tuple(
        NumaNode(2 * i, size, frozenset({i}), socket=i // per_socket) for i, size in enumerate(sizes)
    )
    held = Entry(
        "", "", Role.MAIN, Level.SHARED, binding=True, charges={2 * i: n for i, n in enumerate(charges) if n}
    )
    state = with_qrm(NodeState(Machine(numa=nodes)), {"other": {"main": held}})
    entry = Entry("", "", Role.MAIN, Level.DEDICATED, binding=True, exclusive=exclusive, quantity=need)
    try:
        found = hints(state, Request("new", "main", entry, need))
    except NoRoom:
        return []
    return [(tuple(node // 2 for node in nodes), len(nodes) == found.preferred_size) for nodes in found.sets]


def by_the_rules(sizes, per_socket, charges, need, *, exclusive=True):
    fewest = -(-need // max(sizes))
    free = [0 if exclusive and charge else size - charge for size, charge in zip(sizes, charges, strict=True)]
    return [
        (nodes, count == fewest)
        for count in range(fewest, (len(sizes) if exclusive else 1) + 1)
        for nodes in combinations(range(len(sizes)), count)
        if sum(free[node] for node in nodes) >= need
        and (count > per_socket or len({node // per_socket for node in nodes}) == 1)
    ]


@settings(max_examples=400)
@given(st.data(), st.sampled_from([1, 2, 3, 4, 6, 8, 10]), st.booleans())
def test_they_are_katalysts_for_as_long_as_they_fit_the_list(data, count, exclusive):
    per_socket = data.draw(st.sampled_from([n for n in range(1, count + 1) if count % n == 0]))
    sizes, charges = (
        data.draw(st.lists(s, min_size=count, max_size=count))
        for s in (st.integers(4, 9), st.sampled_from([0, 0, 1, 4]))
    )
    case = sizes, per_socket, charges, data.draw(st.integers(1, 9 * count if exclusive else 10))

    ours, theirs = ask(*case, exclusive=exclusive), by_the_rules(*case, exclusive=exclusive)

    if len(theirs) <= MOST_HINTS:
        assert ours == theirs
    else:
        assert len(ours) == MOST_HINTS and ours == [hint for hint in theirs if hint in set(ours)]
        assert [len(nodes) for nodes, _ in ours] == [len(nodes) for nodes, _ in theirs[:MOST_HINTS]]


@pytest.mark.parametrize(("count", "per_socket"), [(16, 8), (34, 17), (34, 1)])
@pytest.mark.parametrize("wanted", [1, 2, 4, 9, 14])
def test_on_many_nodes_every_free_node_has_a_preferred_set_without_a_wasted_node(count, per_socket, wanted):
    charges = [1, *[0] * (count - 1)]
    found = ask([8] * count, per_socket, charges, 8 * wanted)
    best = [nodes for nodes, preferred in found if preferred]
    assert len(set(found)) == len(found) <= MOST_HINTS
    assert {node for nodes in best for node in nodes} == set(range(1, count))
    assert {len(nodes) for nodes in best} == {wanted}
