# A job whose head and two workers start together. KubeRay makes no PodGroup for a RayJob, so this file has one.
# The operator must run without --batch-scheduler, which would replace the schedulerName.
apiVersion: scheduling.x-k8s.io/v1alpha1
kind: PodGroup
metadata:
  name: tune
spec:
  minMember: 3
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: tune
spec:
  entrypoint: python -c "import ray; ray.init(); print(ray.cluster_resources())"
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    headGroupSpec:
      rayStartParams: {}
      template:
        metadata:
          labels: {scheduling.x-k8s.io/pod-group: tune}
        spec:
          schedulerName: nearfit
          containers:
            - name: ray-head
              image: rayproject/ray:2.49.0
              resources:
                limits: {cpu: 2, memory: 8Gi}
    workerGroupSpecs:
      - groupName: slices
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        # KubeRay does not recognise nearfit's resources as GPUs.
        rayStartParams: {num-gpus: "1"}
        template:
          metadata:
            labels: {scheduling.x-k8s.io/pod-group: tune}
          spec:
            schedulerName: nearfit
            containers:
              - name: ray-worker
                image: rayproject/ray:2.49.0-gpu
                resources:
                  limits:
                    cpu: 4
                    memory: 32Gi
                    nearfit.io/gpu-memory-gib: 19
                    nearfit.io/numa-memory-gib: 32
