import fcntl
import os
import pty
import re
import signal
import struct
import subprocess
import sys
import termios
import urllib.error
from pathlib import Path

import pytest
from rich.cells import cell_len
from rich.console import Console

from nearfit.cli.top import fetch_top
from nearfit.cli.top_printer import top_lines
from tests.support.node import HOST, MEMORY, PERCENT, nearfit
from tests.support.processes import hang, link_process, real_process
from tests.support.standin import gpu
from tests.support.waiting import eventually


def top(rig, *args, containing):
    def shown():
        result = nearfit(
            "top", "--once", "--state-dir", rig.host.state, *args, env=os.environ | {"COLUMNS": "80"}
        )
        assert containing in result.stdout, result.stderr
        return result.stdout

    return eventually(shown)


def words(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_it_says_who_is_hogging_a_gpu(rig):
    rig.start()
    modest, hog = rig.run("modest", {MEMORY: 30, PERCENT: 50, HOST: 8}), rig.run("hog", {MEMORY: 10})
    _, stray = rig.outsider("stray")
    pids = modest.pids["main"], hog.pids["main"], stray
    rig.standin.also(*(f"proc gpu=0 pid={p} mem={g}G sm={g}" for p, g in zip(pids, (5, 52, 1), strict=True)))

    lines = words(top(rig, containing="more memory in use"))

    assert re.sub("[█░]+ ", "", "\n".join(lines[1:])).splitlines() == [
        "GPU 0 Stand-in NUMA 0 35 C 70 W",
        "GiB alloc 40/79 used 58.0",
        "compute alloc 50% used 58%",
        "default/hog/main 52.0 10 52% - OVER watchdog",
        f"{pids[1]} python3 52.0 52%",
        "default/modest/main 5.0 30 5% 50% watchdog",
        f"{pids[0]} python3 5.0 5%",
        "default/stray/main 1.0 - 1% - NO ALLOCATION",
        f"{stray} python3 1.0 1%",
        "GPU 1 Stand-in NUMA 1 35 C 70 W idle",
        "NUMA 0 alloc 8/64 used 0.0",
        "NUMA 1 alloc 0/64 used 0.0",
        "GPU 0 has more memory in use than is allocated. See 'nearfit top'.",
    ]
    assert "GPU 0  Stand-in" not in top(rig, "--gpu", "1", containing="GPU 1")
    assert (
        "no GPU 9. This node has: 0, 1" in nearfit("top", "--gpu", "9", "--state-dir", rig.host.state).stderr
    )


def test_with_the_exporter_alone_any_names_stay_text_within_80_columns(rig):
    uid, pid = rig.outsider("训练" * 20)
    odd = rig.host.add_process(uid, "训练" * 20, "main", {"COMMAND": "[b]\x1b[2J\n\u202e"})
    rig.standin.also(
        f"proc gpu=0 pid={pid} mem=1G", f"proc gpu=0 pid={odd} mem=2G", "proc gpu=0 pid=9 mem=na"
    )
    rig.start_exporter()

    text = top(rig, containing=r"[b]\x1b[2J\n\u202e")

    assert "\x1b" not in text and "(1 PIDs not found)" in text
    assert max(map(cell_len, text.splitlines())) <= 80


def test_it_shows_a_processs_user_host_memory_and_cpu_and_the_port_does_not(rig):
    proc, (_, pid), (_, stuck) = rig.host.root / "proc", rig.outsider("a"), rig.outsider("stuck")
    (proc / "1/root/etc").mkdir(parents=True)
    (proc / "1/root/etc/passwd").write_text(f"[b]\x1bal:x:{os.getuid()}:0::/:\n")
    rig.standin.also(f"proc gpu=0 pid={pid} mem=2G sm=30", f"proc gpu=0 pid={stuck} mem=1G")
    with real_process(mib=100) as real:
        link_process(proc, pid, real)
        link_process(proc, stuck, real)
        hang(proc / f"{stuck}/statm")
        node = rig.start()
        eventually(lambda: len(node.series("container_gpu_processes", "pod")) == 2)
        maps = Path(f"/proc/{node.child.pid}/maps")
        assert "_psutil" not in maps.read_text()

        text = top(rig, containing=r"([b]\x1bal)")

    assert rf"{pid} trainer ([b]\x1bal) 2.0 30% CPU 0% RSS 0.1Gi" in words(text)
    assert f"{stuck} trainer 1.0 0%" in words(text)
    assert max(map(cell_len, text.splitlines())) <= 80
    assert "_psutil" in maps.read_text() and "trainer" not in node.get("/metrics")
    with pytest.raises(urllib.error.HTTPError, match="404"):
        node.get("/top")
    assert node.kill(signal.SIGTERM) == 0


def test_with_nothing_running_it_samples_by_itself_or_says_what_to_do(rig):
    rig.standin.also(f"proc gpu=1 pid={rig.outsider('a')[1]} mem=3G")
    node_only = ("cdi", "api", "katalyst")
    flags = [f"--{k}={v}" for k, v in rig.flags.items() if not any(word in k for word in node_only)]

    alone = nearfit("top", "--once", *flags, env=os.environ | rig.standin.env)
    blind = nearfit("top", "--once", "--gpu-backend=none", *flags)

    assert "default/a/main 3.0 - 0% -" in words(alone.stdout), alone.stderr
    assert "Sampling directly" in alone.stdout
    assert (blind.returncode, "Start one of them, or set --state-dir" in blind.stderr) == (1, True)


def test_in_a_small_terminal_it_keeps_the_heaviest_and_survives_the_node(rig):
    rig.standin.describe(*(gpu(i) for i in range(4)))
    pids = [rig.outsider(f"job-{n}")[1] for n in range(40)]
    rig.standin.also(*(f"proc gpu={n % 4} pid={pid} mem={n + 1}00M" for n, pid in enumerate(pids)))
    rig.start()
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    os.set_blocking(ours, False)
    env = {key: value for key, value in os.environ.items() if key not in ("COLUMNS", "LINES")} | {
        "TERM": "xterm"
    }
    command, seen = [sys.executable, "-m", "nearfit", "top", "--state-dir", rig.host.state], bytearray()

    def shows(text):
        return eventually(lambda: seen.extend(os.read(ours, 1 << 16)) or text in seen)

    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=env) as child:
        try:
            shows(b"job-39")
            shows(b"NUMA 1    ")
            assert b"job-3/" not in seen and b"more containers; see --gpu 3" in seen
            rig.node.kill()
            shows(b"Waiting: nearfit")
        finally:
            child.send_signal(signal.SIGTERM)
    shows(b"\x1b[?1049l")
    os.close(ours)
    os.close(theirs)
    assert child.returncode == 0


def test_eight_busy_gpus_and_a_warning_fit_24_lines_with_each_hog(rig):
    rig.standin.describe(*(gpu(i) for i in range(8)))
    lines = []
    for index in range(8):
        lines.append(f"proc gpu={index} pid={rig.outsider(f'large-{index}')[1]} mem=20G sm=2")
        lines.append(f"proc gpu={index} pid={rig.outsider(f'busy-{index}')[1]} mem=1G sm=97")
    rig.standin.also(*lines)
    rig.start_exporter()
    top(rig, containing="busy-7")

    shown = [line.plain for line in top_lines(fetch_top(rig.host.state), Console(width=80), None, 24)]

    assert len(shown) <= 24
    assert re.findall(r"default/(\w+-\d)", "\n".join(shown)) == [f"busy-{index}" for index in range(8)]
    assert "Check --kubelet-dir" in " ".join(" ".join(shown).split())
