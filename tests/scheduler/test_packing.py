"""How well the policies pack, on traces small enough to keep here. test_simulate.py has the public one."""

import json

from tests.support.node import nearfit


def allocated_percent(directory, nodes, pods, *flags):
    """A node is its CPUs and GPUs. A pod is its CPUs, its GPUs and the thousandths that it takes of each."""
    files = {
        "nodes": ["sn,memory_mib,cpu_milli,gpu"]
        + [f"n{n},65536,{1000 * cpus},{gpus}" for n, (cpus, gpus) in enumerate(nodes)],
        "pods": ["name,memory_mib,cpu_milli,num_gpu,gpu_milli"]
        + [f"p{n},1,{1000 * cpus},{gpus},{milli}" for n, (cpus, gpus, milli) in enumerate(pods)],
    }
    for name, lines in files.items():
        (directory / name).write_text("\n".join(lines))
    result = nearfit("simulate", *(f"--{name}={directory / name}" for name in files), *flags, "-o", "json")
    assert result.returncode == 0, result.stderr
    return {name: row["allocated_percent"] for name, row in json.loads(result.stdout)["policies"].items()}


def test_best_fit_keeps_the_large_node_whole_and_spread_does_not(tmp_path):
    nodes, pods = [(32, 4), (8, 1)], [(1, 1, 500), (1, 1, 500), (4, 4, 1000)]
    found = allocated_percent(tmp_path, nodes, pods, "--in-order", "--policy=best-fit", "--policy=spread")
    assert found == {"best-fit": 100, "spread": 20}


def test_least_fragmentation_leaves_each_gpu_the_cpus_that_it_needs(tmp_path):
    """Best fit gives the pod without a GPU all the CPUs of a small node, whose GPU is then of no use."""
    nodes, pods = [(8, 1)] * 3 + [(24, 1)], [(8, 1, 1000), (8, 0, 0)] + [(8, 1, 1000)] * 3
    policies = "--policy=best-fit", "--policy=least-fragmentation"
    found = allocated_percent(tmp_path, nodes, pods, "--in-order", *policies)
    assert found == {"best-fit": 75, "least-fragmentation": 100}


def test_on_an_overloaded_cluster_least_fragmentation_allocates_the_most(tmp_path):
    nodes = [(64, 8)] * 8 + [(96, 8)] * 4 + [(16, 2)] * 8
    shapes = [(4, 1, 250), (4, 1, 470), (8, 1, 810), (12, 1, 1000), (8, 0, 0), (6, 1, 320), (16, 2, 1000)]
    found = allocated_percent(tmp_path, nodes, shapes * 5, "--seeds=3")
    ours = found.pop("least-fragmentation")
    assert ours > max(found.values()) + 1
