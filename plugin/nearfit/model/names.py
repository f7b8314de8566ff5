"""The resources and annotations that pods' manifests name."""

GPU_MEMORY = "nearfit.io/gpu-memory-gib"
GPU_PERCENT = "nearfit.io/gpu-percent"
GPU_COUNT = "nearfit.io/gpu-count"
NUMA_MEMORY = "nearfit.io/numa-memory-gib"
COUNTED_RESOURCES = (GPU_MEMORY, GPU_PERCENT, GPU_COUNT, NUMA_MEMORY)
WHOLE_GPU = "nvidia.com/gpu"
ID_PREFIX = {
    GPU_MEMORY: "gib",
    GPU_PERCENT: "pct",
    GPU_COUNT: "cnt",
    NUMA_MEMORY: "mem",
    WHOLE_GPU: "gpu",
}
"""What starts each device ID of a resource, and names its socket."""

PREFIX = "nearfit.io/"
NUMA_POLICY = "nearfit.io/numa-policy"
GPU_POLICY = "nearfit.io/gpu-policy"
GPU_UUID = "nearfit.io/gpu-uuid"
HARD_CONSTRAINTS = "nearfit.io/hard-constraints"
SOFT_CONSTRAINTS = "nearfit.io/soft-constraints"
PREEMPTIBLE = "nearfit.io/preemptible"
ASKED_FOR = (NUMA_POLICY, GPU_POLICY, GPU_UUID, HARD_CONSTRAINTS, SOFT_CONSTRAINTS, PREEMPTIBLE)

PLAN = "nearfit.io/plan"
WOKEN = "nearfit.io/woken"
GATE = "nearfit.io/dispatch"
POD_GROUP = "scheduling.x-k8s.io/pod-group"
TICKET = "nearfit.io/ticket"
PROPOSAL = "nearfit.io/proposal"
BOUND_WITH = "nearfit.io/bound-with"
ENDING = "nearfit.io/ending"
WRITTEN_BY_US = frozenset({PLAN, WOKEN, TICKET, PROPOSAL, BOUND_WITH, ENDING})
BOOKS = "nearfit.io/books"
CORDONED_GPUS = "nearfit.io/cordoned-gpus"
GPUS_HEALTHY = "NearfitGpusHealthy"
"""The type of the node's condition."""

COUNT_LABEL = "nearfit.io/gpu-count"
MEMORY_LABEL = "nearfit.io/gpu-memory-gib"
MODEL_LABEL = "nearfit.io/gpu-model"
NODE_LABELS = (COUNT_LABEL, MEMORY_LABEL, MODEL_LABEL)
