"""Reading traces, and replaying them."""

import csv
import json
import random
from pathlib import Path

import pytest

from nearfit.model.errors import NearfitError
from nearfit.model.policies import POLICIES
from nearfit.simulation.replay import Order, Outcome, replay, shuffled
from nearfit.simulation.trace import gpu_demand, read_nodes, read_pods
from tests.support.node import nearfit

OPENB = Path(__file__).parents[3] / "shared/traces/openb"
NODES = "sn,cpu_milli,memory_mib,gpu,model\nsmall,8000,1024,1,T4\nlarge,8000,1024,2,V100\n"
PODS = (
    "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\n"
    "pair,1000,1,2,1000,\nhalf,1000,1,1,600,T4|P4\nlate,1000,1,1,600,\nplain,1000,1,0,0,V100\n"
)


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace(",", ";"),
        lambda text: text.replace(",\n", "\n"),
        lambda text: text.replace(",1000,", ",1.00E+03,"),
        lambda text: text.replace(",\n", ",NaN\n"),
        lambda text: "sep=;\n" + text.replace(",", ";"),
        lambda text: text.replace(",", " , ").rstrip(),
        lambda text: "\n" + text.replace("\n", "\n\n,,,\n"),
        lambda text: text.replace("cpu_milli", "CPU_Milli").replace("name", "NAME").replace("V100", "v100"),
        lambda text: text.replace("\n", ',"a,b"\n'),
        lambda text: text.replace("1000,", "1000.0,").encode("utf-16"),
    ],
)
def test_ordinary_variants_read_the_same(change, write):
    for read, text in ((read_nodes, NODES), (read_pods, PODS)):
        assert read(write("variant", change(text))) == read(write("plain", text))


def test_optional_columns_may_be_missing(write):
    [pod] = read_pods(write("pods", "num_gpu,name,memory_mib,cpu_milli\n2,a,1,1\n"))
    assert gpu_demand(pod) == 2000
    assert len(read_nodes(write("nodes", "sn,cpu_milli,memory_mib,gpu\na,1,1,1"))) == 1


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (PODS.replace("half,1000", "\nhalf,lots"), "line 4: cpu_milli is 'lots'"),
        (
            PODS.replace("600,T4", "1200,T4"),
            "line 3: gpu_milli is '1200'. Write a whole number from 0 to 1000",
        ),
        (PODS.replace("1,2,1000", "1,-2,1000"), "line 2: num_gpu"),
        (PODS.replace("late", "half"), "line 4: 'half' is also on line 3"),
        (PODS.replace("late", ""), "line 4: name is empty"),
        (PODS + "cut,1,1,1,60", "line 6: it ends before gpu_spec"),
        (PODS + "odd,1,1,0,500,\n", "line 6: num_gpu is 0 and gpu_milli is 500"),
        (PODS + "cut,10", "line 6: it ends before memory_mib"),
        (PODS + "long,1,1,1,1,,1", "line 6: it has 7 cells"),
        (PODS + '"open,1', "line 6: .* quotes"),
        (PODS.encode() + b"\xff", "line 6: it is not UTF-8"),
        (NODES, "line 1: the header lacks name, num_gpu"),
        (PODS.partition("\n")[0], "has no pod"),
        ("", "is empty"),
    ],
    ids=range(14),
)
def test_a_bad_row_is_named_by_its_line(content, cause, write):
    with pytest.raises(NearfitError, match=cause):
        read_pods(write("pods", content))


def test_an_endless_file_is_refused():
    with pytest.raises(NearfitError, match="64 MiB"):
        read_pods(Path("/dev/zero"))


def test_in_order_writes_each_pods_place(write, tmp_path):
    files = ["--nodes", write("nodes", NODES), "--pods", write("pods", PODS)]
    result = nearfit("simulate", *files, "--in-order", "--placements", tmp_path / "out", "-o", "json")
    assert (
        tmp_path / "out"
    ).read_text() == "name,node,gpus\npair,large,0;1\nhalf,small,0\nlate,,\nplain,large,\n"
    assert json.loads(result.stdout)["policies"]["least-fragmentation"]["allocated_percent"] == 260 / 3

    assert "would be lost" in nearfit("simulate", *files, "--in-order", "--placements", files[1]).stderr
    assert files[1].read_text() == NODES
    shown = nearfit("simulate", *files, "--seeds=2").stdout
    assert all(shown.count(policy) >= 2 for policy in POLICIES) and "Load, % of all GPUs" in shown


@pytest.mark.parametrize("policy", POLICIES)
def test_a_pod_is_dropped_only_if_it_fits_nowhere_and_nothing_is_oversold(policy, write):
    chance = random.Random(policy)
    nodes = {
        f"n{n}": [chance.randint(20, 90), chance.randint(20, 90), chance.choice([0, 2, 8])] for n in range(20)
    }
    shapes = [(0, 0), (1, 1000), (2, 1000), (8, 1000), (2, 300), *((1, size) for size in range(90, 999, 130))]
    pods = {f"p{n}": [chance.randint(0, 9), chance.randint(0, 9), *chance.choice(shapes)] for n in range(300)}

    def sheet(header, rows):
        with write(header, "").open("r+") as file:
            csv.writer(file).writerows([header.split(","), *([name, *row] for name, row in rows.items())])
        return Path(file.name)

    order = Order(
        read_nodes(sheet("sn,cpu_milli,memory_mib,gpu", nodes)),
        read_pods(sheet("name,cpu_milli,memory_mib,num_gpu,gpu_milli", pods)),
    )
    free = {name: [cpu, memory, [1000] * gpus] for name, (cpu, memory, gpus) in nodes.items()}
    for pod, node, gpus in replay(order, policy):
        cpu, memory, count, size = pods[pod.name]
        fitting = [
            n
            for n, (c, m, g) in free.items()
            if c >= cpu and m >= memory and sum(f >= size for f in g) >= count
        ]
        assert node in (fitting or [""])
        if node:
            left = [f - size * (index in gpus) for index, f in enumerate(free[node][2])]
            free[node] = [free[node][0] - cpu, free[node][1] - memory, left]
            assert len(gpus) == count and min(left, default=0) >= 0


@pytest.mark.skipif(not OPENB.is_dir(), reason="the openb trace is not in ../shared")
def test_on_openb_best_fit_is_as_published_and_ours_is_above_fgd():
    files = (
        read_nodes(OPENB / "openb_node_list_gpu_node.csv"),
        read_pods(OPENB / "openb_pod_list_default.csv"),
    )
    order = shuffled(Order(*files), 42, 130)
    best_fit, ours = (
        Outcome.of(order.nodes, replay(order, p)).at(130) for p in ("best-fit", "least-fragmentation")
    )
    assert abs(best_fit - 93.08) < 0.3 and ours > 95.39
