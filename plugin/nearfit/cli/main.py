"""The command line. Each command imports what it needs only when it runs."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from nearfit import __version__
from nearfit.config import ray
from nearfit.config import scheduler as scheduling
from nearfit.config.node import OPTIONS, NodeSettings, load_settings
from nearfit.config.options import SWITCH, load
from nearfit.model.errors import NearfitError
from nearfit.model.policies import DEFAULT_POLICY, POLICIES

_Command = TypeVar("_Command", bound=Callable[..., Any])


def _takes(*keys: str, **defaults: str) -> Callable[[_Command], _Command]:
    """Adds these settings' flags, and --config. Click only collects their text."""
    options = {**ray.OPTIONS, **OPTIONS, **scheduling.OPTIONS}

    def add(command: _Command) -> _Command:
        for key in reversed(keys):
            option = options[key]
            default = defaults.get(key.replace("-", "_"), option.default)
            text = f"{option.help}  [default: {default}]" if default else option.help
            # A switch may be given with no value.
            bare = {"is_flag": False, "flag_value": "true"} if option.metavar == SWITCH else {}
            command = click.option(f"--{key}", metavar=option.metavar, help=text, **bare)(command)  # type: ignore[arg-type]
        return click.option("--config", metavar="FILE", help="A YAML file with these flags as keys.")(command)

    return add


def _given(flags: dict[str, str | None]) -> dict[str, str]:
    return {name.replace("_", "-"): text for name, text in flags.items() if text is not None}


def _settings(flags: dict[str, str | None], **defaults: str) -> NodeSettings:
    return load_settings(_given(flags), os.environ, flags.get("config"), defaults)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="nearfit")
def nearfit() -> None:
    """GPU slices and NUMA-local host memory for Kubernetes.

    Each setting is a flag, a variable NEARFIT_<FLAG> and a key in the --config file, in that order.
    """


@nearfit.command()
@_takes(*OPTIONS)
def node(**flags: str | None) -> None:
    """Run the node plugin, with the exporter in it."""
    from nearfit.cli import service

    settings = _settings(flags)
    with service.running(settings) as sampling:
        from nearfit.cli.node import run_node

        run_node(settings, sampling)


_SAMPLING = (
    *("gpu-backend", "simulated-gpus", "sample-interval", "state-dir", "kubelet-dir"),
    *("sys-root", "proc-root", "cgroup-root", "log-root", "driver-roots", "ignored-xids", "quiet-period"),
)


@nearfit.command()
@_takes("metrics-address", "dcgm-names", "pod-labels", "api-server", "log-level", "log-format", *_SAMPLING)
def exporter(**flags: str | None) -> None:
    """Run the exporter alone and read-only, beside any other GPU plugin."""
    from nearfit.cli import service

    settings = _settings(flags)
    with service.running(settings) as sampling:
        from nearfit.cli.exporter import run_exporter

        run_exporter(settings, sampling)


@nearfit.command()
@click.option("--once", is_flag=True, help="Print one picture and exit.")
@click.option("--gpu", type=int, metavar="INDEX", help="Show one GPU, with more of its processes.")
@_takes(*_SAMPLING)
def top(once: bool, gpu: int | None, **flags: str | None) -> None:
    """Show who is allocated each GPU and who uses it, live."""
    settings = _settings(flags)
    from nearfit.cli.top import show_top

    show_top(settings, once=once, gpu=gpu)


@nearfit.command()
@click.option("-o", "--output", type=click.Choice(["table", "json"]), default="table", show_default=True)
@_takes("state-dir", "log-root")
def status(output: str, **flags: str | None) -> None:
    """Show this node's allocations and free room."""
    settings = _settings(flags)
    from nearfit.cli.status import show_status

    show_status(settings, as_json=output == "json")


@nearfit.command()
@click.option("-o", "--output", type=click.Choice(["table", "json"]), default="table", show_default=True)
@click.option("--exporter", is_flag=True, help="Check only what 'nearfit exporter' needs.")
@_takes(*OPTIONS)
def doctor(output: str, exporter: bool, **flags: str | None) -> None:
    """Check this node for 'nearfit node' with these settings. Exits with 1 on a fault."""
    settings = _settings(flags)
    from nearfit.cli.doctor.run import run_doctor

    run_doctor(settings, exporter_only=exporter, as_json=output == "json")


@nearfit.command()
@click.argument("gpu")
@_takes("state-dir")
def clear_hold(gpu: str, **flags: str | None) -> None:
    """Return a GPU to service after its reset.

    Some Xids hold a GPU out of service until it has been reset. Reset it first: this command only ends the
    hold. GPU is an index or a UUID.
    """
    settings = _settings(flags)
    from nearfit.cli.clear_hold import clear_hold as clear

    clear(settings.state_dir, gpu)


@nearfit.command()
@click.argument("files", nargs=-1, metavar="[FILE]...")
@click.option(
    "--scheduler-name",
    default="default-scheduler",
    show_default=True,
    metavar="NAME",
    help="What replaces hami-scheduler and kai-scheduler.",
)
def convert(files: tuple[str, ...], scheduler_name: str) -> None:
    """Rewrite HAMi's and KAI's GPU requests as nearfit's.

    It reads YAML or JSON manifests from each FILE, or from standard input, and writes them to standard
    output with their comments and layout. Standard error says what was rounded or not carried over. A
    request that cannot be converted is left as it was, and the exit status is then 1.
    """
    from nearfit.cli.convert import run_convert

    run_convert(files, scheduler_name)


@nearfit.command()
def unlabel() -> None:
    """Take nearfit's labels and annotation off every node, after it has been uninstalled."""
    from nearfit.kube.client import ApiServer
    from nearfit.kube.nodes import unlabel_all

    click.echo(f"Nodes unlabelled: {len(unlabel_all(ApiServer.required(os.environ)))}")


@nearfit.command()
@click.option("--print-config", is_flag=True, help="Print the matching KubeSchedulerConfiguration and exit.")
@_takes(*scheduling.OPTIONS)
def scheduler(print_config: bool, **flags: str | None) -> None:
    """Run the extender, which sends a pod only where it fits, with the queue and gangs."""
    settings = load(scheduling.SchedulerSettings, _given(flags), os.environ, flags.get("config"))
    if print_config:
        import yaml

        from nearfit.scheduler.extender.kube_config import kube_scheduler_config

        kubeconfig = next(filter(os.path.isfile, os.environ.get("KUBECONFIG", "").split(os.pathsep)), "")
        click.echo(yaml.safe_dump(kube_scheduler_config(settings, kubeconfig), sort_keys=False), nl=False)
    else:
        from nearfit.cli.scheduler import run_scheduler

        run_scheduler(settings)


@nearfit.command()
@click.option("-n", "--namespace", help="Show only its workloads.  [default: all]")
@click.option("-o", "--output", type=click.Choice(["table", "json"]), default="table", show_default=True)
@_takes("scheduler-name", "policy", "queue-order", "keep-room-after")
def queue(namespace: str | None, output: str, **flags: str | None) -> None:
    """Show each gated pod and gang that waits: its position, its wait and the reason."""
    settings = load(scheduling.SchedulerSettings, _given(flags), os.environ, flags.get("config"))
    from nearfit.cli.queue import show_queue

    show_queue(settings, namespace, as_json=output == "json")


@nearfit.command()
@click.argument("pod")
@click.option("-n", "--namespace", default="default", show_default=True)
@click.option(
    "--policy",
    type=click.Choice(list(POLICIES), case_sensitive=False),
    default=DEFAULT_POLICY,
    show_default=True,
)
@click.option("-o", "--output", type=click.Choice(["table", "json"]), default="table", show_default=True)
def explain(pod: str, namespace: str, policy: str, output: str) -> None:
    """Say, node by node, whether POD or NAMESPACE/POD fits, and why not."""
    from nearfit.cli.explain import explain as show

    before, _, name = pod.rpartition("/")
    show(namespace if before in ("", "pod", "pods") else before, name, policy, as_json=output == "json")


@nearfit.command()
@click.option(
    "--nodes",
    required=True,
    type=click.Path(path_type=Path),
    metavar="CSV",
    help="Columns: sn, cpu_milli, memory_mib, gpu, and optionally model.",
)
@click.option(
    "--pods",
    required=True,
    type=click.Path(path_type=Path),
    metavar="CSV",
    help="Columns: name, cpu_milli, memory_mib, num_gpu, and optionally gpu_milli and gpu_spec.",
)
@click.option(
    "--policy",
    "policies",
    multiple=True,
    type=click.Choice(list(POLICIES), case_sensitive=False),
    help="It may be repeated.  [default: all; with --in-order, the first]",
)
@click.option("--seeds", type=click.IntRange(1, 100), help="How many random orders to average.  [default: 1]")
@click.option(
    "--load",
    type=click.IntRange(1, 1000),
    metavar="PERCENT",
    help="How much of the GPUs the pods ask for.  [default: 130]",
)
@click.option("--in-order", is_flag=True, help="Offer each pod once, as listed.")
@click.option(
    "--placements",
    type=click.Path(path_type=Path, dir_okay=False),
    help="With --in-order, write name,node,gpus here.",
)
@click.option("-o", "--output", type=click.Choice(["table", "json"]), default="table", show_default=True)
def simulate(
    *,
    nodes: Path,
    pods: Path,
    policies: tuple[str, ...],
    seeds: int | None,
    load: int | None,
    in_order: bool,
    placements: Path | None,
    output: str,
) -> None:
    """Replay a trace through the scheduling plugins, and compare policies."""
    if in_order and (seeds or load):
        raise click.UsageError("--in-order takes the pods as they are. Leave out --seeds and --load.")
    if placements and (not in_order or len(set(policies)) > 1):
        raise click.UsageError(
            "--placements is for a single run. Add --in-order, and name one policy at most."
        )
    from nearfit.cli.simulate import run_simulation

    chosen = policies or ([DEFAULT_POLICY] if in_order else list(POLICIES))
    run_simulation(
        (nodes, pods),
        chosen,
        0 if in_order else seeds or 1,
        load or 130,
        placements,
        as_json=output == "json",
    )


@nearfit.command()
@_takes(*ray.OPTIONS, metrics_address=ray.OPTIONS["metrics-address"].default)
def ray_exporter(**flags: str | None) -> None:
    """Export Ray jobs, clusters and services, with the GPUs that they hold."""
    settings = load(ray.RaySettings, _given(flags), os.environ, flags.get("config"))
    from nearfit.cli.ray import run_ray_exporter

    run_ray_exporter(settings)


_DEMO_ADDRESS = "127.0.0.1:0"


@nearfit.command()
@click.option("--once", is_flag=True, help="Print the result and exit.")
@_takes("metrics-address", metrics_address=_DEMO_ADDRESS)
def demo(once: bool, **flags: str | None) -> None:
    """Run a whole node on simulated GPUs, with no cluster and no root."""
    settings = _settings(flags, metrics_address=_DEMO_ADDRESS)
    from nearfit.cli.demo import run_demo

    run_demo(settings.metrics_address, once=once)


def main() -> None:
    # gRPC's own log lines repeat ours in a form that nobody can act on.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        nearfit(prog_name="nearfit")
    except NearfitError as error:
        click.echo(f"nearfit: {error}", err=True)
        sys.exit(1)
