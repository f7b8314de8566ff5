"""Runs the code blocks of docs/quick-start.md in order, and checks the output that the page shows.

The lab has no registry, so the image from hack/lab/build-image takes the place of the `docker` block.
"""

import os
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support.cluster import DEPLOY, helm, kubectl
from tests.support.standin import gpu
from tests.support.waiting import eventually

pytestmark = pytest.mark.timeout(400)

PAGE = DEPLOY.parent / "docs/quick-start.md"


def steps():
    """Each shell block, with the output that the page shows for it."""
    found = []
    for language, text in re.findall(r"^```(\w*)\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE):
        if language == "sh":
            found.append((text, []))
        else:
            assert language == "text", f"this test cannot follow a block of {language!r}"
            found[-1][1].extend(text.splitlines())
    return found


def ctr_images(*args):
    subprocess.run(["ctr", "-n", "k8s.io", "images", *args], check=True)


class Shell:
    """Keeps its variables from one block to the next, as the reader's shell does."""

    def __init__(self, directory):
        self.directory, self.variables = directory, dict(os.environ)
        (directory / "deploy").symlink_to(DEPLOY)

    def run(self, block):
        result = subprocess.run(
            ["bash", "-aeuo", "pipefail", "-c", f"{block}\nenv -0 >variables"],
            cwd=self.directory,
            env=self.variables,
            capture_output=True,
            text=True,
            check=False,
        )
        assert result.returncode == 0, f"{block}\n{result.stdout}\n{result.stderr}"
        entries = (self.directory / "variables").read_text().split("\0")
        self.variables = dict(entry.split("=", 1) for entry in entries if entry)
        return result.stdout

    def expect(self, block, lines):
        """In the page's output, `...` stands for any text."""
        output = self.run(block)
        for line in lines:
            pattern = ".*".join(map(re.escape, line.split("...")))
            assert re.search(f"^{pattern}$", output, re.MULTILINE), f"no {line!r} in:\n{output}"
        return output


@pytest.fixture
def shell(cluster, tmp_path):
    cluster.standin.describe(gpu(0), gpu(1))
    ctr_images("tag", "--force", "lab.test/busybox:1", "docker.io/library/busybox:1")
    yield Shell(tmp_path)
    print(kubectl("get", "pods,events", "--all-namespaces"))
    print(*map(Path.read_text, Path("/var/log/pods").glob("*/nearfit/*")))
    cluster.delete("--all")
    helm("uninstall", "nearfit", "-n", "nearfit", "--wait", "--ignore-not-found", "--timeout=100s")
    kubectl("delete", "namespace/nearfit", "--ignore-not-found")


def test_the_quick_start_leads_from_an_empty_cluster_to_a_pod_and_its_metrics(
    shell, cluster, standin_library, tmp_path
):
    standin_values = {
        "host": {"driverRoots": [str(standin_library)]},
        "extraEnv": [{"name": "NVML_STANDIN_FILE", "value": f"/proc/1/root{cluster.standin.path}"}],
    }
    seen = ""
    for block, shown in steps():
        if block.startswith("docker build"):
            [built] = set(re.findall(r"\$IMAGE:\S+", block))
            ctr_images("import", "--local", standin_library.parent / "nearfit.tar")
            ctr_images("tag", "--force", "lab.test/nearfit:1", shell.run(f"echo {built}").strip())
        elif shown:
            # These blocks only read. Labels and metrics can lag by less time than a reader takes to type.
            seen += eventually(lambda block=block, shown=shown: shell.expect(block, shown), 10)
        else:
            seen += shell.run(block)
        if ">my-values.yaml" in block:
            with (tmp_path / "my-values.yaml").open("a") as values:
                yaml.safe_dump(standin_values, values)

    print(seen)
    assert "NEARFIT_GPU_UUIDS=" in seen and "nearfit_container_gpu_memory_used_bytes{" in seen
    assert cluster.pods() == {}
