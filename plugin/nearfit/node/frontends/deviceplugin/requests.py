"""A pod's request, from the device IDs that the kubelet gave it and, if there is one, the API server."""

from nearfit.kube.pods import NodePods
from nearfit.kubelet.device_checkpoint import PodDevices
from nearfit.kubelet.manager_state import KubeletManagerState
from nearfit.model import concurrency, names
from nearfit.model.errors import NearfitError
from nearfit.model.machine import Machine
from nearfit.model.request import MOST_CONTAINERS, ContainerRequest, PlacementOptions, PodRequest
from nearfit.model.units import GpuUuid, PodUid


class NotSeenYet(NearfitError):
    """The kubelet heard of the pod before we did."""

    @classmethod
    def on(cls, api: NodePods) -> "NotSeenYet":
        cause = (
            f"cannot be reached ({api.error})" if api.error else f"has no such pod on node {api.node_name}"
        )
        return cls(
            f"waiting to read the pod's annotations: the API server {cause}. "
            "Check nearfit's NODE_NAME and RBAC, or run it with --api-server=none."
        )


def guess_concurrency_groups(devices: PodDevices) -> concurrency.ConcurrencyGroups:
    counted = {name: held for name, held in devices.items() if held.is_counted}
    if not 1 < len(counted) <= MOST_CONTAINERS:
        return ()
    return concurrency.from_shared_ids(
        {name: {(r, id_) for r, ids in held.ids.items() for id_ in ids} for name, held in counted.items()}
    )


def request_of(
    pod: PodUid, devices: PodDevices, machine: Machine, managers: KubeletManagerState, api: NodePods | None
) -> PodRequest:
    seen = api.get(pod) if api else None
    if api and not seen:
        raise NotSeenYet.on(api)
    whole = {GpuUuid(id_) for held in devices.values() for id_ in held.ids.get(names.WHOLE_GPU, ())}
    return PodRequest(
        pod,
        tuple(
            ContainerRequest.from_limits(
                container, {resource: len(ids) for resource, ids in held.ids.items()}
            )
            for container, held in devices.items()
            if held.is_counted
        ),
        seen.concurrency_groups if seen else guess_concurrency_groups(devices),
        PlacementOptions.from_annotations(seen.annotations) if seen else PlacementOptions(),
        tuple(sorted(whole)),
        managers.pinned_nodes(pod),
        machine.nodes_of(managers.exclusive_cpus(pod)),
    )
