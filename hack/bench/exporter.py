"""The exporter's speed and memory, as ratios in one run. docs/benchmarks.md has the method."""

import argparse
import contextlib
import http.client
import json
import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from hack.bench.common import (
    at_least,
    cpu_seconds,
    eight_gpus,
    family_of,
    for_the_record,
    judge,
    machine,
    timed,
)
from nearfit.host import procfs
from tests.support import standin
from tests.support.pod_resources import PodResourcesServer
from tests.support.waiting import eventually

GPUS = 8
PER_CONTAINER = 4
ROUNDS = 15
WINDOW = 15
CHURN, BATCH = 20_000, 250


def scrape(port):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as connection:
        connection.request("GET", "/metrics")
        return connection.getresponse().read()


def samples_in(body):
    return sum(map(float, re.findall(rb"^nearfit_gpu_samples_total.* (\S+)$", body, re.MULTILINE)))


def series_in(body):
    return sum(not line.startswith(b"#") for line in body.splitlines())


@contextlib.contextmanager
def beside_a_kubelet(library):
    with (
        machine(library, eight_gpus(), poll_ms=50) as rig,
        contextlib.closing(PodResourcesServer(rig.host.root / "kubelet")) as kubelet,
    ):
        yield rig, kubelet


@contextlib.contextmanager
def sleepers(count):
    """Starts real processes, because the peer reads many of each one's procfs files."""
    pids, sleep = [], shutil.which("sleep")
    try:
        pids.extend(os.posix_spawn(sleep, ["sleep", "1800"], {}) for _ in range(count))
        yield pids
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        for pid in pids:
            os.waitpid(pid, 0)


def populate(rig, kubelet, pids):
    """Gives each real PID a made-up cgroup, and each container a time-sliced replica."""
    lines, cgroups = [], {}
    for number in range(len(pids) // PER_CONTAINER):
        uid, made_up = rig.outsider(f"job-{number}")
        rig.host.place_pages(uid, {0: (256 + number) << 12, 1: 0})
        kubelet.assign(f"job-{number}", f"{standin.uuid(number % GPUS)}::{number}")
        for pid in pids[number * PER_CONTAINER :][:PER_CONTAINER]:
            cgroups[pid] = (rig.host.root / f"proc/{made_up}/cgroup").read_text()
            lines.append(f"proc gpu={number % GPUS} pid={pid} mem={30_000 + number}K sm={number % 23}")
    for pid, text in cgroups.items():
        (rig.host.root / f"proc/{pid}").mkdir(exist_ok=True)
        (rig.host.root / f"proc/{pid}/cgroup").write_text(text)
    rig.standin.also(*lines)


def procfs_surcharge(rig, pids):
    """Returns how much longer the real cgroup files take to read than the made-up ones."""

    def read(root):
        return statistics.median(
            timed(lambda: [procfs.read_file(root, pid, "cgroup") for pid in pids]) for _ in range(3)
        )

    return max(0, read("/proc") - read(str(rig.host.root / "proc")))


def time_scrapes(port, peer):
    """Returns the median seconds of our first scrape of a snapshot, our next one and the peer's.

    The counter of samples tells the snapshots apart. A round counts only if its first scrape has a new
    snapshot and its second has the same one.
    """
    rounds, last = [], samples_in(scrape(port))
    while len(rounds) < ROUNDS:
        # The pause is no multiple of the interval, so some rounds overlap a collection, as real scrapes do.
        time.sleep(1.13)
        bodies = []
        times = [timed(lambda: bodies.append(scrape(port))) for _ in range(2)]  # noqa: B023
        times += [timed(lambda: scrape(peer["port"]))] if peer else []
        first, second = map(samples_in, bodies)
        if last != first == second:
            rounds.append(times)
        last = second
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


@contextlib.contextmanager
def peer_exporter(python, rig):
    command = [python, Path(__file__).with_name("nvitop_peer.py"), "4"]
    options = {"env": os.environ | rig.standin.env, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **options) as peer:
        yield json.loads(peer.stdout.readline())


def speed(library, count, peer_python):
    with (
        beside_a_kubelet(library) as (rig, kubelet),
        sleepers(count) as pids,
        contextlib.ExitStack() as stack,
    ):
        populate(rig, kubelet, pids)
        peer = stack.enter_context(peer_exporter(peer_python, rig)) if peer_python else None
        node = rig.start_exporter(sample_interval="1s")
        port = int(node.url().rpartition(":")[2])
        eventually(lambda: sum(node.series("container_gpu_processes", "pod").values()) == count, 60)
        eventually(lambda: len(node.series("container_gpu_granted", "pod")) == count // PER_CONTAINER, 60)

        def collections():
            return samples_in(scrape(port)) / GPUS

        first, before = collections(), cpu_seconds(node.child.pid)
        time.sleep(WINDOW)
        cpu = (cpu_seconds(node.child.pid) - before) / (collections() - first) + procfs_surcharge(rig, pids)

        first_scrape, further_scrape, *theirs = time_scrapes(port, peer)

        print(f"{count} processes in {count // PER_CONTAINER} containers: {series_in(scrape(port))} series")
        met = []
        if peer:
            print(f"  nvitop-exporter has {series_in(scrape(peer['port']))} series")
            met.append(at_least("its scrape / our first of a snapshot", theirs[0], first_scrape, 3))
            met.append(at_least("its scrape / a further one of ours", theirs[0], further_scrape, 20))
            met.append(
                at_least("its CPU for a collection / ours", statistics.median(peer["costs"][1:]), cpu, 5)
            )
        else:
            for_the_record("our first scrape of a snapshot / a further one", first_scrape, further_scrape)
            print(f"  our CPU for a collection: {1000 * cpu:.1f} ms; give --peer to compare")
        return all(met)


def churn(library):
    with beside_a_kubelet(library) as (rig, _):
        node = rig.start_exporter(sample_interval="50ms")
        sizes = []
        for batch in range(CHURN // BATCH):
            pods = [rig.outsider(f"job-{batch}-{number}") for number in range(BATCH)]
            rig.standin.also(
                *(f"proc gpu={n % GPUS} pid={pid} mem=32M sm=1" for n, (_, pid) in enumerate(pods))
            )
            mark = re.compile(rf'^nearfit_container_gpu_busy_seconds_total.*,pod="job-{batch}-', re.MULTILINE)
            eventually(lambda mark=mark: len(mark.findall(node.get("/metrics"))) == BATCH)
            sizes.append(sum(process.memory_info().rss for process in family_of(node.child.pid)) / 2**20)
            for uid, _ in pods:
                rig.host.remove_pod(uid)
            for path in [*rig.host.root.glob("log/containers/*"), *rig.host.root.glob("log/pods/*")]:
                path.unlink() if path.is_symlink() else path.rmdir()
    quarter = len(sizes) // 4
    early, late = statistics.median(sizes[quarter : 2 * quarter]), statistics.median(sizes[-quarter:])
    print(f"{CHURN} short-lived containers")
    figure = f"{late:.1f} / {early:.1f} MiB"
    return judge("resident memory, last quarter / second", figure, "at most 1.03x", late <= 1.03 * early)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peer", metavar="PYTHON", help="the Python of an environment that has nvitop-exporter"
    )
    parser.add_argument("--processes", type=int, nargs="*", default=[1000, 10_000], metavar="N")
    parser.add_argument("--no-churn", action="store_true")
    args = parser.parse_args()
    if not all(0 < count <= 16_000 and count % PER_CONTAINER == 0 for count in args.processes):
        parser.error(f"--processes takes multiples of {PER_CONTAINER}, up to 16000")
    with tempfile.TemporaryDirectory() as directory:
        library = standin.build(Path(directory))
        met = [speed(library, count, args.peer) for count in args.processes]
        met += [] if args.no_churn else [churn(library)]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
