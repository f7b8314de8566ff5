# `node` runs the privileged node plugin, which includes the exporter.
# `exporter` runs only the exporter, unprivileged, beside any other GPU plugin.
mode: node

image:
  # No image is published. Build the Dockerfile and push it where your nodes can pull it.
  repository: nearfit
  # If this is empty, the tag is the chart's appVersion.
  tag: ""
  # If this is set, it replaces the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The settings in docs/configuration.md, such as `whole-gpus: none`. They decide which RBAC permissions the
# chart creates. Set directories under `host` and the port under `port` instead.
config:
  log-format: json
# Settings that replace those of `config` on the nodes with the label nearfit.io/config=NAME, such as
# `inference: {whole-gpus: none}`. Each entry has a DaemonSet of its own; see docs/install.md.
nodeConfigs: {}

# Paths on the node.
host:
  kubeletDir: /var/lib/kubelet
  # The kubelet uses this path even if its root directory is elsewhere.
  devicePluginDir: /var/lib/kubelet/device-plugins
  stateDir: /var/lib/nearfit
  cdiDir: /var/run/cdi
  toolkitCdiDir: /etc/cdi
  cgroupRoot: /sys/fs/cgroup
  logRoot: /var/log
  # Used only if config.apis has qrm. If this is empty, nearfit uses the kubelet's plugins_registry. For
  # Katalyst's out-of-band manager, write /var/lib/katalyst/plugin-socks.
  qrmSocketDir: ""
  # Used only if config.apis has qrm. If this is empty, nearfit imports nothing from Katalyst.
  katalystState: /var/lib/katalyst/qrm_advisor/memory_plugin_state
  # Where to look for NVML if no runtime has put it in the container. The defaults are the host's own files, the
  # GPU Operator's driver container and GKE's driver directory. Only a privileged pod can read them.
  driverRoots: [/, /run/nvidia/driver, /home/kubernetes/bin/nvidia]

# The content of Katalyst's file of extra control knobs; see docs/qrm.md.
qrmKnobs: {}

# The port for /metrics, /healthz and /readyz.
port: 9480
hostNetwork: false

# The exporter alone gets its GPUs from NVIDIA's runtime. Name that runtime's class here, unless it is the default.
runtimeClassName: ""
exporter:
  # Turn this on for nodes that do not have NVIDIA's runtime.
  privileged: false

priorityClassName: system-node-critical
# Turn this on for clusters, such as GKE, that allow that priority class only in a namespace with a quota for it.
# This is not a GPU quota; for that, see docs/quotas.md.
priorityQuota: false
openshift:
  # The SecurityContextConstraints that the DaemonSet may use. On OpenShift, write privileged.
  scc: ""
resources:
  requests: {cpu: 50m, memory: 128Mi}
  # The CPU limit is high on purpose. A throttled plugin registers late after a kubelet restart, which fails pods.
  limits: {cpu: 2, memory: 512Mi}

# Under GPU Operator 26.7 or later, add `nvidia.com/gpu.deploy.client: "true"`, so that the Operator stops nearfit
# before it unloads the driver; see docs/install.md.
nodeSelector:
  kubernetes.io/os: linux
# Whatever the affinity, nearfit's pod leaves a node that has the label nearfit.io/paused.
affinity: {}
# Pods with slices need the plugin for as long as they run, so the plugin tolerates every taint.
tolerations:
  - operator: Exists
# How many nodes of each DaemonSet may be without a ready pod in an upgrade: a number or a percentage.
maxUnavailable: 1
# On how many nodes at once the new pod starts beside the old one, which shortens the gap between them: a number or
# a percentage. It has no effect with hostNetwork or `mode: exporter`; see docs/install.md.
maxSurge: 0

podLabels: {}
podAnnotations: {}
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

admissionPolicy:
  # Refuse malformed requests for nearfit's resources, with a message that gives the fix.
  requests: true
  # Refuse nearfit.io/gpu-percent without nearfit.io/gpu-memory-gib. Turn this on if your quotas cover only memory.
  requireGpuMemory: false
  # Convert HAMi's and KAI's requests as pods are created. This needs the MutatingAdmissionPolicy API; see
  # docs/converting.md.
  convert: false
  # Let each nearfit pod patch only its own node, and only nearfit's labels, annotation and condition.
  nodeWrites: true
# On `helm uninstall`, a Job removes those labels and that annotation from all nodes. Turn this off if other
# releases of nearfit remain.
unlabelOnUninstall: true

# The scheduler for pods with `schedulerName: nearfit`; see docs/scheduler.md. Turn it on in one release only.
scheduler:
  enabled: false
  # The stock kube-scheduler, of your cluster's minor version, such as YOUR-MIRROR/kube-scheduler:v1.34.3.
  kubeSchedulerImage: ""
  # One replica leads, and the others stand by.
  replicas: 2
  # Experimental: further processes that only plan. With 0, the leader does all the planning; see docs/gangs.md.
  planners: 0
  # Install the PodGroup CRD. Leave this off if the cluster has it from scheduler-plugins. Uninstalling keeps the CRD.
  podGroupCrd: false
  # The settings of `nearfit scheduler`, except its addresses, TLS, role and Leases' namespace.
  config:
    log-format: json
  # 5,000 nodes with 100,000 pods need up to 1 GiB.
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 2Gi}
  kubeSchedulerResources:
    requests: {cpu: 100m, memory: 128Mi}
  priorityClassName: system-cluster-critical
  nodeSelector:
    kubernetes.io/os: linux
  tolerations: []

# Metrics of KubeRay's objects; see docs/ray.md. Turn it on in one release only.
rayExporter:
  enabled: false
  # The settings of `nearfit ray-exporter`, except its address.
  config:
    log-format: json
  resources:
    requests: {cpu: 20m, memory: 96Mi}
    limits: {memory: 512Mi}
  nodeSelector:
    kubernetes.io/os: linux
  tolerations: []

# The PodMonitor and the PrometheusRule need the Prometheus Operator.
# Give them the labels that your Prometheus selects.
podMonitor:
  enabled: false
  interval: 15s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
# A ConfigMap with the dashboard, for Grafana's sidecar to load.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"
