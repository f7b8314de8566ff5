"""How much GPU each policy allocates, on the openb trace and on other mixes of its pods."""

import argparse
import random
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

from hack.bench.common import judge
from hack.bench.fgd import Fgd
from nearfit.model import names
from nearfit.model.policies import DEFAULT_POLICY, POLICIES
from nearfit.scheduler.framework import plugins
from nearfit.simulation.replay import Order, Outcome, replay, shuffled
from nearfit.simulation.trace import MILLI, gpu_count, gpu_demand, read_nodes, read_pods

LOAD = 130
PUBLISHED_BEST_FIT, PUBLISHED_FGD = 93.08, 95.39


def _slices(pods):
    return [pod for pod in pods if 0 < gpu_demand(pod) < MILLI]


def _resized(pods, sizes):
    chance = random.Random(1)
    return [
        replace(pod, limits={"main": {names.GPU_MEMORY: chance.choice(sizes), names.GPU_COUNT: 1}})
        if 0 < gpu_demand(pod) < MILLI
        else pod
        for pod in pods
    ]


def _with_models(pods, nodes):
    chance, models = random.Random(1), [gpu.name for node in nodes for gpu in node.state.machine.gpus]
    picky = {pod.uid for pod in chance.sample(pods, len(pods) // 3) if pod.limits}
    return [replace(p, models=frozenset(chance.sample(models, 2))) if p.uid in picky else p for p in pods]


MIXES = {
    "openb": lambda pods, _: pods,
    "slices": lambda pods, _: _slices(pods),
    "multi-gpu": lambda pods, _: pods + [pod for pod in pods if gpu_count(pod) > 1] * 12,
    "cpu-only": lambda pods, _: pods + [pod for pod in pods if not pod.limits],
    "any-size": lambda pods, _: _resized(pods, range(50, 951, 10)),
    "models": _with_models,
}


def run(directory, mix, policy, seed):
    nodes = read_nodes(directory / "openb_node_list_gpu_node.csv")
    pods = MIXES[mix](read_pods(directory / "openb_pod_list_default.csv"), nodes)
    plugins.SCORERS["Fgd"], POLICIES["fgd"] = Fgd(pods), {"Fgd": 1}
    order = shuffled(Order(nodes, pods), seed, LOAD)
    return Outcome.of(nodes, replay(order, policy))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="the directory with openb's node and pod lists")
    parser.add_argument("--mixes", nargs="+", choices=MIXES, default=list(MIXES))
    parser.add_argument("--policies", nargs="+", default=["best-fit", "fgd", DEFAULT_POLICY])
    parser.add_argument("--seeds", type=int, help="default: 10 for openb, and 3 for the others")
    args, means, met = parser.parse_args(), {}, []
    with ProcessPoolExecutor() as pool:
        for mix in args.mixes:
            seeds = range(42, 42 + (args.seeds or (10 if mix == "openb" else 3)))
            print(f"{mix}, {len(seeds)} seeds")
            jobs = {p: [pool.submit(run, args.trace, mix, p, seed) for seed in seeds] for p in args.policies}
            for policy, some in jobs.items():
                runs = [job.result() for job in some]
                ends = [found.at(LOAD) for found in runs]
                means[mix, policy] = statistics.fmean(ends)
                large = sum(r.placed[8] for r in runs) / max(1, sum(r.offered[8] for r in runs))
                print(
                    f"  {policy}: {statistics.fmean(r.at(100) for r in runs):.2f}% at 100% load; "
                    f"{means[mix, policy]:.2f}% (sd {statistics.pstdev(ends):.2f}) at {LOAD}%; "
                    f"{large:.1%} of 8-GPU pods",
                    flush=True,
                )
    if found := means.get(("openb", "best-fit")):
        goal = f"within 0.3 of {PUBLISHED_BEST_FIT}"
        met.append(judge("BestFit on openb", f"{found:.2f}", goal, abs(found - PUBLISHED_BEST_FIT) <= 0.3))
    for mix in args.mixes if DEFAULT_POLICY in args.policies else ():
        ours = means[mix, DEFAULT_POLICY]
        baseline = PUBLISHED_FGD if mix == "openb" else means.get((mix, "best-fit"), 0)
        met.append(judge(f"ours on {mix}", f"{ours:.2f}", f"over {baseline:.2f}", ours > baseline))
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
