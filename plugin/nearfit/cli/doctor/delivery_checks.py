"""Checks that containers can get their GPUs."""

from collections.abc import Iterator

from nearfit.cli.doctor.findings import Finding, Node, Result, from_text, ok, skipped
from nearfit.node import delivery
from nearfit.node.frontends.deviceplugin.whole_specs import WholeSpecs


def toolkit(node: Node) -> Iterator[Finding]:
    survey = node.delivery.survey
    if not survey.gpus or node.settings.gpu_backend != "nvml":
        yield skipped("There is no real GPU to deliver to containers.")
    elif findings := [*survey.findings(), *_stale_specs(node)]:
        yield from (from_text(Result.FAULT if f.blocks else Result.WARNING, f.text) for f in findings)
    elif survey.source and survey.source.covers(survey.gpus):
        yield ok(f"Containers get every GPU through {survey.source.origin}.")
    else:
        yield ok("Containers get their GPUs from NVIDIA's runtime, which is the default.")


def _stale_specs(node: Node) -> list[delivery.Finding]:
    whole = [gpu for gpu in node.delivery.survey.gpus if gpu.can_be_whole]
    _, stale = WholeSpecs(node.settings, node.delivery).nvidias_specs(whole, contested=False)
    return [delivery.Finding(text, blocks=True) for text in stale.values()]
