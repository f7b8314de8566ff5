"""The help of each metric that a snapshot gives, by its name without `nearfit_`. These names are public."""

GPU_READINGS = {
    "memory_used_bytes": "Memory in use, as the driver reports it.",
    "memory_reserved_bytes": "Memory that the driver keeps for itself.",
    "memory_free_bytes": "Memory that is neither used nor reserved.",
    "utilization_ratio": "The share of time in which any kernel ran.",
    "memory_utilization_ratio": "The share of time in which memory was read or written.",
    "encoder_utilization_ratio": "How busy the video encoder is.",
    "decoder_utilization_ratio": "How busy the video decoder is.",
    "temperature_celsius": "The GPU's temperature.",
    "memory_temperature_celsius": "The temperature of the GPU's memory.",
    "power_watts": "The power that the GPU draws.",
    "power_limit_watts": "The power that the GPU may draw.",
    "energy_joules_total": "Energy used since the driver was loaded.",
    "sm_clock_hertz": "The multiprocessors' clock.",
    "memory_clock_hertz": "The memory's clock.",
    "ecc_corrected_errors_total": "Memory errors corrected since the driver was loaded.",
    "ecc_uncorrected_errors_total": "Memory errors not corrected since the driver was loaded.",
    "pcie_replays_total": "PCIe packets sent again.",
    "remapped_corrected_rows_total": "Memory rows replaced after corrected errors.",
    "remapped_uncorrected_rows_total": "Memory rows replaced after uncorrected errors.",
    "remap_pending": "1 if a row's replacement waits for a reset.",
    "remap_failed": "1 if a row could not be replaced.",
    "recovery_action": "The recovery that the driver asks for, as NVML's code: 0 none, 1 reset, 2 reboot.",
}

# Each name maps to the field of ContainerUsage that has its value, and to its help.
CONTAINER = {
    "memory_used_bytes": ("memory_used", "GPU memory that the container's processes use."),
    "memory_limit_bytes": ("memory_limit", "GPU memory allocated to the container."),
    "utilization_ratio": ("busy", "The share of time in which the container's kernels ran."),
    "encoder_utilization_ratio": ("encoder", "The container's use of the video encoder."),
    "decoder_utilization_ratio": ("decoder", "The container's use of the video decoder."),
    "compute_assigned_ratio": ("compute_assigned", "Compute allocated to the container."),
    "processes": ("process_count", "The number of the container's processes on the GPU."),
    "granted": (
        "is_allocated",
        "1 if the container has an allocation on this GPU, and 0 if it uses it without one.",
    ),
    "memory_overrun": (
        "overrun",
        "1 once the container has exceeded its memory for the whole of --overrun-grace.",
    ),
    "assigned_seconds_total": (
        "assigned_seconds",
        "Allocated GPU-seconds: the container's share of the GPU, multiplied by the time.",
    ),
    "busy_seconds_total": ("busy_seconds", "GPU-seconds in which the container's kernels ran."),
    "energy_joules_total": ("energy", "The container's part of the GPU's energy."),
}

NUMA = {
    "total": "The NUMA node's memory.",
    "hugepages": "Memory set aside as hugepages.",
    "reserved": "Memory set aside by --reserved-memory.",
    "allocatable": "The memory that can be allocated.",
    "assigned": "Memory allocated to pods.",
    "free": "Allocatable memory that is not allocated.",
}

HELP = {
    "gpu_info": "1 for each GPU, with its model, driver, bus id, NUMA node, MIG mode and pool.",
    "gpu_memory_total_bytes": "The GPU's memory.",
    "gpu_memory_allocatable_bytes": "Allocatable memory: the total less the driver's reserve, in whole GiB.",
    "gpu_memory_assigned_bytes": "Memory allocated to pods.",
    "gpu_compute_assigned_ratio": "Compute allocated to pods.",
    **{f"gpu_{name}": text for name, text in GPU_READINGS.items()},
    "gpu_xid_errors_total": "Xid events since nearfit started, by code.",
    "gpu_healthy": "0 if the GPU is lost, fails its readings or has errors, else 1.",
    "gpus_missing": "GPUs that are on the PCI bus, but that the driver does not list.",
    "gpu_available": "1 if the GPU can take new allocations, else 0.",
    "gpu_sample_age_seconds": "Time since the driver last answered for this GPU.",
    "gpu_samples_total": "Samples taken of this GPU.",
    "gpu_query_failing": "1 for each query that is unsupported, gives an error or gives an impossible value.",
    "gpu_processes_reliable": "0 if a process list failed or held an impossible PID, else 1.",
    "gpu_processes_unresolved": "NVML's processes that have ended, changed PID or are not visible.",
    **{f"container_gpu_{name}": text for name, (_, text) in CONTAINER.items()},
    "container_gpu_limit_info": "1 for each allocation, with what enforces its memory and its compute.",
    **{f"numa_memory_{name}_bytes": text for name, text in NUMA.items()},
    "pod_numa_memory_assigned_bytes": "Host memory allocated to the pod on the NUMA node.",
    "pod_numa_memory_used_bytes": "The pod's anonymous and file pages on the NUMA node.",
    "container_qrm_memory_bytes": "The memory reported to the QRM caller, with its QoS level and nodes.",
    "pod_info": "1 for each pod, with those of its labels that --pod-labels allows.",
    "source_up": "1 if this data source is working, else 0.",
    "node_warnings": "The number of problems that 'nearfit status' and 'nearfit top' list.",
    "pods_waiting": "Pods on this node that are waiting for an allocation.",
}
