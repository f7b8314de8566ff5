"""The kubelet's PodResources service, over real gRPC."""

import time
from concurrent.futures import ThreadPoolExecutor

import grpc

from nearfit._proto.podresources import api_pb2 as api
from nearfit._proto.podresources import api_pb2_grpc as rpc


class PodResourcesServer(rpc.PodResourcesListerServicer):
    def __init__(self, kubelet_dir):
        self.pods, self.allocatable, self.calls = [], [], []
        self.refusal = None
        (kubelet_dir / "pod-resources").mkdir(exist_ok=True)
        self._server = grpc.server(ThreadPoolExecutor(2))
        rpc.add_PodResourcesListerServicer_to_server(self, self._server)
        self._server.add_insecure_port(f"unix:{kubelet_dir}/pod-resources/kubelet.sock")
        self._server.start()

    def assign(self, pod, *ids, resource="nvidia.com/gpu"):
        devices = [{"resource_name": resource, "device_ids": [id_]} for id_ in ids]
        self.pods.append(
            {"namespace": "default", "name": pod, "containers": [{"name": "main", "devices": devices}]}
        )

    def List(self, request, context):
        self.calls.append(time.monotonic())
        if self.refusal:
            context.abort(self.refusal, "refused")
        return api.ListPodResourcesResponse(pod_resources=self.pods)

    def GetAllocatableResources(self, request, context):
        devices = [{"resource_name": "nvidia.com/gpu", "device_ids": self.allocatable}]
        return api.AllocatableResourcesResponse(devices=devices)

    def close(self):
        self._server.stop(None).wait()
