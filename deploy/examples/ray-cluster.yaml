# A head and two workers on slices, as one gang. KubeRay's operator must run with
# --batch-scheduler=scheduler-plugins, and nearfit's scheduler-name must list scheduler-plugins-scheduler.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: shared
  labels:
    ray.io/gang-scheduling-enabled: "true"
spec:
  headGroupSpec:
    rayStartParams: {}
    template:
      spec:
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
        spec:
          containers:
            - name: ray-worker
              image: rayproject/ray:2.49.0-gpu
              resources:
                limits:
                  cpu: 4
                  memory: 32Gi
                  nearfit.io/gpu-memory-gib: 19
                  nearfit.io/gpu-percent: 25
                  nearfit.io/numa-memory-gib: 32
