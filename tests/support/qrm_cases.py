"""Cases worked out by hand from docs/qrm.md, in the form that tests/qrm/test_cases.py runs."""

from google.protobuf.json_format import MessageToDict

from tests.support.node import GIB
from tests.support.qrm import BOUND, DEDICATED, EXCLUSIVE, RESIZING, qos, request, total

# Each node offers 10 GiB.
MACHINE = {"numa_bytes": [12 * GIB] * 4, "reserved_bytes": [2 * GIB] * 4, "socket_of_numa": [0, 0, 1, 1]}
ACROSS_SOCKETS = [[0, 1, 2], [0, 1, 3], [0, 2, 3], [1, 2, 3], [0, 1, 2, 3]]
ERROR, NO_RESULT = {"error": True}, {"no_result": True}


def case(name, *steps, **config):
    return {"name": name, "machine": MACHINE, "config": config, "steps": steps}


def step(rpc, fields, expect):
    return {"rpc": rpc, "request": fields, "expect": expect}


def hints(*args, expect, **fields):
    return step("GetTopologyHints", MessageToDict(request(*args, **fields)), expect)


def allocate(*args, expect, **fields):
    return step("Allocate", MessageToDict(request(*args, **fields)), expect)


def offered(preferred, others=()):
    return {"hints": [{"nodes": nodes, "preferred": nodes in preferred} for nodes in (*preferred, *others)]}


def given(nodes, gib):
    return {"cpuset_mems": nodes, "allocated_quantity": gib * GIB}


def listed(**pods):
    return step("GetResourcesAllocation", {}, {"containers": {f"{p}/main": got for p, got in pods.items()}})


CASES = [
    case(
        "unbound-levels-get-what-bound-pods-leave",
        allocate("db", 3, DEDICATED, [1], expect=given("1", 3)),
        allocate("train", 1, EXCLUSIVE, [2], expect=given("2", 10)),
        allocate("web", 5, expect=given("0,3", 5)),
        allocate("batch", 5, qos("reclaimed"), expect=given("0-3", 0)),
        allocate("agent", 5, qos("system"), expect=given("0-3", 0)),
        allocate("proxy", 5, qos("system", binding="true"), expect=given("0-1,3", 0)),
        hints("small", 20, expect={"hints": None}),
        hints("large", 21, expect=ERROR),
    ),
    case(
        "a-removed-pod-returns-its-node",
        allocate("web", 2, expect=given("0-3", 2)),
        allocate("db", 7, BOUND, [3], expect=given("3", 7)),
        listed(web=given("0-2", 2), db=given("3", 7)),
        hints("next", 4, BOUND, expect=offered([[0], [1], [2]])),
        step("RemovePod", {"pod_uid": "db"}, {}),
        listed(web=given("0-3", 2)),
        hints("next", 4, BOUND, expect=offered([[0], [1], [2], [3]])),
    ),
    case(
        "an-exclusive-pod-prefers-the-fewest-unused-nodes",
        allocate("db", 1, BOUND, [0], expect=given("0", 1)),
        # A node that is in use adds no room to a set, so nodes 0 and 1 alone are not offered.
        hints("train", 15, EXCLUSIVE, expect=offered([[2, 3]], ACROSS_SOCKETS)),
        allocate("train", 15, EXCLUSIVE, [2, 3], expect=given("2-3", 20)),
        step(
            "GetTopologyAwareResources",
            {"pod_uid": "train", "container_name": "main"},
            {"aggregated_quantity": 20 * GIB, "per_numa": {"2": 10 * GIB, "3": 10 * GIB}},
        ),
        allocate("late", 1, BOUND, [3], expect=ERROR),
    ),
    case(
        "only-the-main-container-is-charged-and-for-the-whole-pod",
        allocate("db", 1, BOUND | total(6), [1], container="init", expect=NO_RESULT),
        allocate("db", 1, BOUND | total(6), container="logs", expect=NO_RESULT),
        allocate("db", 5, BOUND | total(6), [1], expect=given("1", 6)),
        allocate("db", 1, BOUND | total(6), container="logs", expect=given("1", 0)),
        hints("fits", 4, BOUND, expect=offered([[0], [1], [2], [3]])),
        hints("large", 5, BOUND, expect=offered([[0], [2], [3]])),
    ),
    case(
        "only-a-shared-pod-is-resized-and-it-stays-on-its-node",
        allocate("db", 3, DEDICATED, [2], expect=given("2", 3)),
        allocate("web", 2, BOUND, [2], expect=given("2", 2)),
        hints("web", 7, BOUND | RESIZING, expect=offered([[2]])),
        allocate("web", 7, BOUND | RESIZING, [2], expect=given("2", 7)),
        allocate("web", 8, BOUND | RESIZING, [2], expect=ERROR),
        allocate("db", 2, DEDICATED | RESIZING, [2], expect=ERROR),
        listed(db=given("2", 3), web=given("2", 7)),
    ),
    case(
        "a-refused-request-changes-nothing",
        allocate("unbound", 1, qos("dedicated"), [0], expect=ERROR),
        allocate("unknown", 1, qos("golden"), expect=ERROR),
        allocate("nowhere", 1, BOUND, [4], expect=ERROR),
        allocate("large", 11, BOUND, [0], expect=ERROR),
        listed(),
        step(
            "GetTopologyAwareAllocatableResources",
            {},
            {"allocatable": [10 * GIB] * 4, "capacity": [12 * GIB] * 4},
        ),
    ),
    case(
        "settings-exempt-a-pod-and-fill-in-enhancements",
        allocate("probe", 99, DEDICATED | {"example.com/debug": ""}, [0], expect={}),
        allocate("db", 1, qos("dedicated"), [3], expect=given("3", 1)),
        listed(db=given("3", 1)),
        debug_annotation_keys=["example.com/debug"],
        enhancement_defaults={"numa_binding": "true"},
    ),
]
