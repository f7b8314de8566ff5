"""Checks the kubelet, its other plugins, and nearfit's own directories."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

from nearfit.cli.doctor.findings import Finding, Node, fault, ok, skipped, warning
from nearfit.cli.service import find_api
from nearfit.config.knobs import read_knobs
from nearfit.formats.checkpoint import Damaged
from nearfit.host.files import list_names, require_writable
from nearfit.kube.nodes import kubelet_version
from nearfit.kubelet.device_checkpoint import device_checkpoint_file
from nearfit.kubelet.manager_state import KubeletManagerState
from nearfit.kubelet.sockets import KUBELET_SOCKET, check_directory, check_length, listener
from nearfit.model.allocation import QRM, SLICES
from nearfit.model.errors import NearfitError, quote
from nearfit.model.state import NodeState
from nearfit.model.versions import NEWEST_MINOR, OLDEST_MINOR, SUPPORTED_KUBERNETES, minor_of
from nearfit.node.frontends.deviceplugin.conflicts import ConflictDetector
from nearfit.node.frontends.qrm.endpoint import SOCKET
from nearfit.node.frontends.qrm.frontend import katalyst_serves
from nearfit.node.frontends.qrm.katalyst import take_over
from nearfit.node.manager.store import read_state
from nearfit.node.manager.transaction import Transaction
from nearfit.runtime.tasks import TaskRunner

_FIRST_PID_NAMESPACE = "pid:[4026531836]"
_SOCKET_FIX = "Run as root, and check the kubelet, --kubelet-dir and --device-plugin-dir."


def _socket(node: Node) -> Path:
    settings = node.settings
    return (
        settings.kubelet_dir / "pod-resources" if node.exporter_only else settings.plugins_dir
    ) / KUBELET_SOCKET


def sockets(node: Node) -> Iterator[Finding]:
    path = _socket(node)
    if not node.exporter_only:
        check_directory(path.parent)
        device_checkpoint_file(node.settings.plugins_dir).read()
    yield (
        fault(f"No kubelet answers on {path}.", _SOCKET_FIX)
        if listener(path) is None
        else ok(f"The kubelet listens on {path}.")
    )


def version(node: Node) -> Iterator[Finding]:
    supported = f"nearfit supports Kubernetes {SUPPORTED_KUBERNETES}"
    try:
        api = find_api(node.settings)
        found = kubelet_version(api.server, api.node_name) if api else ""
    except NearfitError as error:
        yield skipped(f"{supported}, and could not read this node's version: {error}")
        return
    if (minor := minor_of(found)) is None:
        yield skipped(f"{supported}, and there is no API server to ask for this node's version.")
    elif minor < OLDEST_MINOR:
        yield fault(
            f"The kubelet is {quote(found)}, and {supported}.",
            "Upgrade the node, or run only 'nearfit exporter' or --apis=qrm on it.",
        )
    elif minor > NEWEST_MINOR:
        yield warning(
            f"The kubelet is {quote(found)}, and {supported}.",
            "Use a nearfit release that supports it, since the kubelet's state files can change.",
        )
    else:
        yield ok(f"The kubelet is {quote(found)}, and {supported}.")


def pid_namespace(node: Node) -> Iterator[Finding]:
    """The kernel reports PID 0 for a socket's peer that is outside our PID namespace."""
    pid, fix = listener(_socket(node)), "Set hostPID: true."
    if pid == 0:
        yield fault("The kubelet's process is not visible, so GPU use cannot be attributed.", fix)
    elif pid or os.readlink("/proc/self/ns/pid") == _FIRST_PID_NAMESPACE:
        yield ok("The host's processes are visible.")
    else:
        yield warning(
            "This may not be the host's PID namespace, and there is no kubelet to compare with.", fix
        )


def _stored_state(node: Node) -> NodeState:
    try:
        return read_state(node.settings.state_dir) or NodeState()
    except NearfitError:
        return NodeState()  # The directories check reports this error.


def conflicting_plugin(node: Node) -> Iterator[Finding]:
    if not node.machine.gpus:
        yield skipped("There is no GPU.")
    elif conflict := ConflictDetector(
        node.settings, time.monotonic, None, TaskRunner(), _stored_state(node)
    ).find(node.machine, device_checkpoint_file(node.settings.plugins_dir).read()):
        yield fault(
            f"Another GPU plugin, {conflict.name}, advertises GPUs of this node, so nearfit withholds them.",
            "Remove that plugin from this node, or run only 'nearfit exporter' beside it.",
        )
    else:
        yield ok("No other plugin advertises these GPUs.")


def memory_manager(node: Node) -> Iterator[Finding]:
    if KubeletManagerState(node.settings.kubelet_dir).pins_memory():
        yield warning(
            "The kubelet's Memory Manager pins Guaranteed pods without counting nearfit's allocations, "
            "so the two together can overcommit a NUMA node.",
            "Set the kubelet's memoryManagerPolicy to None, or cover its pods with --reserved-memory.",
        )
    else:
        yield ok("The kubelet's Memory Manager is off.")


def qrm(node: Node) -> Iterator[Finding]:
    settings = node.settings
    require_writable(settings.qrm_dir, "--qrm-socket-dir")
    check_length(settings.qrm_dir / SOCKET, "--qrm-socket-dir")
    read_knobs(settings.qrm_knobs)
    take_over(dry_run := Transaction(state := _stored_state(node)), settings)
    new = dry_run.state.of(QRM).keys() - state.of(QRM).keys()
    if katalyst_serves(settings):
        yield fault(
            "Katalyst's own memory plugin is running, so nearfit waits.",
            "Remove qrm_memory_plugin from Katalyst's --agents.",
        )
    else:
        yield ok(f"The QRM socket goes in {settings.qrm_dir}, and {len(new)} pods are yet to be imported.")


def logs(node: Node) -> Iterator[Finding]:
    root = node.settings.log_root
    if os.path.isdir(root / "containers"):
        yield ok(f"{len(list_names(root / 'containers'))} containers have links in {root}.")
    else:
        yield warning(
            f"{root}/containers does not exist, so metrics will show IDs instead of names.",
            "Point --log-root at the host's /var/log.",
        )


def directories(node: Node) -> Iterator[Finding]:
    settings = node.settings
    for flag, path in (("--state-dir", settings.state_dir), ("--cdi-dir", settings.cdi_dir)):
        there = require_writable(path, flag)
        if (disk := os.statvfs(there)).f_blocks and not disk.f_bfree:
            yield fault(f"{there} is full, so no pod can be placed.", "Free some space on that file system.")
            return
    try:
        state = read_state(settings.state_dir)
    except Damaged as error:
        yield warning(f"{error}.", "Start 'nearfit node', which rebuilds it.")
    else:
        pods = len(state.of(SLICES)) if state else 0
        yield ok(f"The state and CDI directories are writable, and {pods} pods have allocations.")
