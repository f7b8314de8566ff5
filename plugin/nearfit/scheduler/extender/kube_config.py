"""The configuration of the stock kube-scheduler that calls us."""

from typing import Any

from nearfit.config.scheduler import SchedulerSettings
from nearfit.config.values import Address
from nearfit.scheduler.framework.node_info import GPU_RESOURCES


def kube_scheduler_config(settings: SchedulerSettings, kubeconfig: str = "") -> dict[str, Any]:
    host, port = settings.listen
    address = Address("127.0.0.1" if host in ("", "0.0.0.0", "::") else host, port)
    extender: dict[str, Any] = {
        "urlPrefix": f"{'https' if settings.tls_cert else 'http'}://{address}",
        **{f"{verb}Verb": verb for verb in ("filter", "prioritize", "preempt", "bind")},
        "weight": 1,
        "nodeCacheCapable": True,
        # A gang's bind calls are held for up to 120 s.
        "httpTimeout": "150s",
    }
    if settings.tls_cert:
        files = {"caFile": "ca.crt", "certFile": "tls.crt", "keyFile": "tls.key"}
        extender |= {
            "enableHTTPS": True,
            "tlsConfig": {key: f"/etc/nearfit/client/{name}" for key, name in files.items()},
        }
    # These two plugins spread pods, which works against our packing.
    spreading = ("NodeResourcesFit", "NodeResourcesBalancedAllocation")
    return {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        **({"clientConnection": {"kubeconfig": kubeconfig}} if kubeconfig else {}),
        "leaderElection": {"leaderElect": True, "resourceName": settings.scheduler_name[0]},
        # If we saw only a sample of the nodes, we could reject them all although another fits.
        "percentageOfNodesToScore": 100,
        # A gang's reservation stays idle while its pods back off.
        "podMaxBackoffSeconds": 4,
        "profiles": [
            {
                "schedulerName": name,
                "plugins": {"score": {"disabled": [{"name": plugin} for plugin in spreading]}},
                # We count these ourselves. A node's status shows 0 for whole GPUs while all are sliced, so
                # kube-scheduler would never ask us to preempt there.
                "pluginConfig": [
                    {"name": "NodeResourcesFit", "args": {"ignoredResources": list(GPU_RESOURCES)}}
                ],
            }
            for name in settings.scheduler_name
        ],
        "extenders": [extender],
    }
