# Four small servers, spread over the GPUs of nodes whose largest GPU has more than 40 GiB.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: replicas
spec:
  replicas: 4
  selector:
    matchLabels: {app: replicas}
  template:
    metadata:
      labels: {app: replicas}
      annotations:
        nearfit.io/gpu-policy: spread
    spec:
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: nearfit.io/gpu-memory-gib, operator: Gt, values: ["40"]}
      containers:
        - name: main
          image: busybox:1
          command: [sh, -c, "env | grep -E '^(NVIDIA|NEARFIT)_'; sleep 3600"]
          resources:
            limits:
              nearfit.io/gpu-memory-gib: 10
