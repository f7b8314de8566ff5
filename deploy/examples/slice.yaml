# A quarter of a GPU, with host memory on that GPU's NUMA node. Change the image and sizes to suit you.
apiVersion: v1
kind: Pod
metadata:
  name: slice
spec:
  # Kubernetes can add this toleration automatically only to pods that request nvidia.com/gpu.
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists}
  containers:
    - name: main
      image: busybox:1
      command: [sh, -c, "env | grep -E '^(NVIDIA|NEARFIT)_'; sleep 3600"]
      resources:
        limits:
          nearfit.io/gpu-memory-gib: 19
          nearfit.io/gpu-percent: 25
          nearfit.io/numa-memory-gib: 32
          memory: 32Gi
