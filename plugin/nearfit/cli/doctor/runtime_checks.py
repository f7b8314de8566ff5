"""Checks the container runtime, and the cgroups that it shares with the kubelet."""

import os
from collections.abc import Iterator

from nearfit.cli.doctor.findings import Finding, Node, fault, ok, skipped, warning
from nearfit.host.cgroups import Cgroups
from nearfit.host.container_runtime import OLDEST_WITH_CDI, Runtime
from nearfit.model.errors import NearfitError

_CONSEQUENCE = "no slice can get its GPU"


def _unknown(why: str) -> Finding:
    return warning(
        f"The runtime was not checked: {why}.",
        "Run as root in the host's PID namespace, or give --runtime-socket.",
    )


def cdi(node: Node) -> Iterator[Finding]:
    runtime, ours = node.runtime, node.settings.cdi_dir
    if not isinstance(runtime, Runtime):
        yield _unknown(runtime)
    elif (oldest := OLDEST_WITH_CDI.get(runtime.name)) is None:
        yield warning(
            f"{runtime} is not known to support CDI. Without it, {_CONSEQUENCE}.", "Use containerd or CRI-O."
        )
    elif runtime.version < oldest:
        yield fault(
            f"{runtime} ignores CDI: {_CONSEQUENCE}.", f"Upgrade it to {'.'.join(map(str, oldest))} or later."
        )
    elif runtime.cdi is False:
        yield fault(
            f"CDI is off in {runtime}: {_CONSEQUENCE}.",
            "Set enable_cdi = true in its CRI plugin, and restart it.",
        )
    elif not runtime.reads_specs_in(ours):
        theirs = ", ".join(runtime.cdi_dirs or ()) or "no directory"
        yield fault(
            f"{runtime} reads specs in {theirs}, and not in {ours}.",
            "Set --cdi-dir to one of those, mounted at the same path as on the host.",
        )
    else:
        yield ok(f"CDI is on in {runtime}.")


def cgroup_mount(node: Node) -> Iterator[Finding]:
    top = Cgroups(node.settings.cgroup_root).top()
    if node.exporter_only:
        yield ok(f"The pods are under {top.path}.")
    elif not os.path.exists(f"{top.path}/cpuset.mems"):
        yield fault(
            f"{top.path} has no cpuset controller, so no pod can be pinned.",
            "Enable cpuset in cgroup.subtree_control above it; under systemd, delegate it.",
        )
    elif not os.access(f"{top.path}/cpuset.mems", os.W_OK):
        yield fault(f"{top.path} is not writable.", "Run as root, and mount --cgroup-root read-write.")
    else:
        yield ok(f"cgroup v{1 if top.v1 else 2} is writable, and the pods are under {top.path}.")


def cgroup_driver(node: Node) -> Iterator[Finding]:
    try:
        kubelets = (
            "systemd" if Cgroups(node.settings.cgroup_root).top().below.endswith(".slice") else "cgroupfs"
        )
    except NearfitError:
        yield skipped("The kubelet's cgroups were not found.")
        return
    runtime = node.runtime
    if not isinstance(runtime, Runtime) or runtime.systemd is None:
        yield _unknown(
            runtime if isinstance(runtime, str) else f"{runtime} does not report its cgroup driver"
        )
    elif kubelets != (runtimes := "systemd" if runtime.systemd else "cgroupfs"):
        yield fault(
            f"The kubelet uses {kubelets} and {runtime} uses {runtimes}, so pins would not reach containers.",
            "Make the kubelet's cgroupDriver and containerd's SystemdCgroup agree.",
        )
    else:
        yield ok(f"The kubelet and {runtime} both use {kubelets}.")
