"""The chart and its image in the lab. hack/lab/build-image must have run."""

import json
import subprocess

from tests.support.cluster import DEPLOY, helm

IMAGE = "lab.test/nearfit"
OURS = ["--namespace", "nearfit"]


def load_images(tools):
    """Tags 1 and 2 are the same image, so that a change of tag is an upgrade."""
    ctr = ["ctr", "-n", "k8s.io", "images"]
    for name in ("nearfit.tar", "kube-scheduler.tar"):
        subprocess.run([*ctr, "import", "--local", tools / name], check=True, stdout=subprocess.DEVNULL)
    subprocess.run(
        [*ctr, "tag", "--force", f"{IMAGE}:1", f"{IMAGE}:2"], check=True, stdout=subprocess.DEVNULL
    )


def values_for(standin):
    """The values with which the chart's pods load the NVML stand-in from the host."""
    return {
        "image.repository": IMAGE,
        "image.tag": "1",
        "host.driverRoots": [standin.env["LD_LIBRARY_PATH"]],
        "extraEnv": [{"name": "NVML_STANDIN_FILE", "value": f"/proc/1/root{standin.path}"}],
    }


def install(values, *more):
    pairs = (f"--set-json={key}={json.dumps(value)}" for key, value in values.items())
    options = ["--create-namespace", "--wait", "--timeout=100s"]
    helm("upgrade", "--install", "nearfit", DEPLOY / "chart", *OURS, *options, *pairs, *more)
