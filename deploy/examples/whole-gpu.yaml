# A whole GPU, as with NVIDIA's plugin, and host memory near it.
apiVersion: v1
kind: Pod
metadata:
  name: whole-gpu
spec:
  containers:
    - name: main
      image: busybox:1
      command: [sh, -c, "env | grep -E '^(NVIDIA|NEARFIT)_'; sleep 3600"]
      resources:
        limits:
          nvidia.com/gpu: 1
          nearfit.io/numa-memory-gib: 64
          memory: 64Gi
