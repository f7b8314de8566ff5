# 40 GiB on each of the two best-linked GPUs. If the host memory near them is full, the pod takes remote memory.
apiVersion: v1
kind: Pod
metadata:
  name: two-gpus
  annotations:
    nearfit.io/numa-policy: preferred
spec:
  containers:
    - name: main
      image: busybox:1
      command: [sh, -c, "env | grep -E '^(NVIDIA|NEARFIT)_'; sleep 3600"]
      resources:
        limits:
          nearfit.io/gpu-memory-gib: 80
          nearfit.io/gpu-count: 2
          nearfit.io/numa-memory-gib: 64
          memory: 64Gi
