"""Katalyst's names for resources and annotations."""

MEMORY = "memory"
RECLAIMED_MEMORY = "resource.katalyst.kubewharf.io/reclaimed_memory"

LEVEL = "katalyst.kubewharf.io/qos_level"
ENHANCEMENTS = tuple(f"katalyst.kubewharf.io/{kind}_enhancement" for kind in ("cpu", "memory", "network"))
BINDING = "numa_binding"
EXCLUSIVE = "numa_exclusive"
TOTAL = "pod.kubernetes.io/pod-aggregated-requests"
RESIZING = "pod.kubernetes.io/inplace-update-resizing"
