"""What the node costs when it is not answering: its start, its memory and its idle CPU."""

import compileall
import signal
import statistics
import subprocess
import sys
import time

import nearfit
from hack.bench.calls import peer_on
from hack.bench.common import (
    add_pod,
    at_most,
    cpu_seconds,
    eight_gpus,
    family_of,
    for_the_record,
    judge,
    machine,
    remove_pod,
    timed,
    with_api,
)
from tests.support.node import COUNT, HOST, MEMORY, PERCENT
from tests.support.rigs import gpus_of
from tests.support.waiting import eventually

STARTS = 9
IDLE_SECONDS = 30
PODS, CHURN = 110, 10_000
LIMITS = {MEMORY: 5, PERCENT: 5, HOST: 1}
# The six that nearfit is built on, and the others that the node loads before it registers.
LIBRARIES = (
    "import asyncinotify, cgroupspy.controllers, click, google.protobuf.message, grpc.aio, msgspec, "
    "prometheus_client, psutil, pynvml"
)


def pss(pid):
    """As in a container. The kernel's own figure would charge this process half of our libraries."""
    own, files = 0, {}
    for process in family_of(pid):
        for mapped in process.memory_maps():
            own += mapped.anonymous
            files[mapped.path] = max(files.get(mapped.path, 0), mapped.rss - mapped.anonymous)
    return (own + sum(files.values())) / 2**20


def idle_percent(pid, scrape=lambda: None):
    time.sleep(3)
    before, began = cpu_seconds(pid), time.monotonic()
    for _ in range(IDLE_SECONDS // 15):
        time.sleep(15)
        scrape()
    return 100 * (cpu_seconds(pid) - before) / (time.monotonic() - began)


def start(library, binary):
    print("Start to registered, with 8 GPUs and an API server")
    # The libraries have their bytecode, and so does nearfit in its image.
    compileall.compile_dir(nearfit.__path__[0], quiet=1)
    with with_api(library) as (rig, api):

        def ours():
            rig.kubelet.plugins = {}
            began = time.perf_counter()
            node = rig.launch(api.env, api_server="auto", sample_interval="1s")
            assert rig.kubelet.wait_until(
                lambda: all(map(rig.kubelet.healthy, (MEMORY, PERCENT, COUNT, HOST)))
            )
            took = time.perf_counter() - began
            node.kill(signal.SIGTERM)
            return took

        def imports():
            return timed(lambda: subprocess.run([sys.executable, "-c", LIBRARIES], check=True))

        def theirs():
            with machine(library, eight_gpus()) as other:
                began = time.perf_counter()
                with peer_on(other, binary):
                    return time.perf_counter() - began

        rows = [[work() for work in (ours, imports, *[theirs] * bool(binary))] for _ in range(STARTS)]
    starting, importing, *peer = map(statistics.median, zip(*rows, strict=True))
    met = [at_most("ours / importing our libraries", starting, importing, 2)]
    if peer:
        for_the_record("ours / NVIDIA's", starting, peer[0])
    return met


def at_rest(library, binary):
    print("With 8 GPUs and an API server: both of our processes")
    with with_api(library) as (rig, api):
        node = rig.start(api.env, api_server="auto", sample_interval="1s")
        pid = node.child.pid
        alone = idle_percent(pid)
        met = [judge("idle CPU with no pods", f"{alone:.2f}% of a core", "under 1%", alone < 1)]
        pods = [add_pod(rig, api, f"pod-{number}", LIMITS) for number in range(PODS)]
        eventually(lambda: api.events(pods[-1].name))
        busy = idle_percent(pid)
        met.append(judge(f"idle CPU with {PODS} pods", f"{busy:.2f}% of a core", "under 1%", busy < 1))
        rig.standin.also(*(f"proc gpu={gpus_of(pod)[0]} pid={pod.pids['main']} mem=4G sm=4" for pod in pods))
        working = idle_percent(pid, lambda: node.get("/metrics"))
        print(f"  CPU with a GPU process in each, and a scrape every 15 s: {working:.2f}% of a core")
        first, sizes = pss(pid), []
        for number in range(CHURN):
            if number % 100 == 0:
                node.get("/metrics")
                sizes.append(pss(pid))
                api.writes.clear()
            remove_pod(rig, api, pods.pop(0))
            pods.append(add_pod(rig, api, f"pod-{PODS + number}", LIMITS))
    quarter = len(sizes) // 4
    early, late = statistics.median(sizes[quarter : 2 * quarter]), statistics.median(sizes[-quarter:])
    met += [
        judge(
            f"PSS with {PODS} pods",
            f"{first:.1f} MiB, and at most {max(sizes):.1f} in the churn",
            "under 85",
            max(sizes) < 85,
        ),
        judge(
            f"PSS over {CHURN} pods, last quarter / second",
            f"{late:.1f} / {early:.1f} MiB",
            "at most 1.01x",
            late <= 1.01 * early,
        ),
    ]
    if binary:
        with machine(library, eight_gpus()) as rig, peer_on(rig, binary) as peer:
            print(f"  NVIDIA's, with no exporter: {idle_percent(peer.pid):.2f}% and {pss(peer.pid):.1f} MiB")
    return met
