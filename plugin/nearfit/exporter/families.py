"""Every metric's name, less `nearfit_`, and its help. These names are public."""

GPU_READINGS = {
    "memory_used_bytes": "Memory in use, as the driver reports it.",
    "memory_reserved_bytes": "Memory that the driver keeps for itself.",
    "memory_free_bytes": "Memory that is neither used nor reserved.",
    "utilization_ratio": "The share of time in which any kernel ran.",
    "memory_utilization_ratio": "The share of time in which memory was read or written.",
    "encoder_utilization_ratio": "How busy the video encoder is.",
    "decoder_utilization_ratio": "How busy the video decoder is.",
    "temperature_celsius": "The GPU's temperature.",
    "memory_temperature_celsius": "Its memory's temperature.",
    "power_watts": "The power that it draws.",
    "power_limit_watts": "The power that it may draw.",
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
    "recovery_action": "What the driver asks for, by NVML's code: 0 nothing, 1 a reset, 2 a reboot.",
}

# Each with the field of a row that holds it.
CONTAINER = {
    "memory_used_bytes": ("memory_used", "GPU memory that the container's processes use."),
    "memory_limit_bytes": ("memory_limit", "GPU memory booked for it; limit_info says what enforces that."),
    "utilization_ratio": ("busy", "The share of time in which its kernels ran."),
    "encoder_utilization_ratio": ("encoder", "Its use of the video encoder."),
    "decoder_utilization_ratio": ("decoder", "Its use of the video decoder."),
    "compute_assigned_ratio": ("compute_assigned", "Compute booked for it."),
    "processes": ("process_count", "Its processes on the GPU."),
    "granted": ("is_allocated", "1 if it was granted this GPU, and 0 if it uses it without a grant."),
    "memory_overrun": ("overrun", "1 once it has been over its booked memory for the whole grace."),
    "assigned_seconds_total": (
        "assigned_seconds",
        "GPU-seconds booked: its share of the GPU, times the time.",
    ),
    "busy_seconds_total": ("busy_seconds", "GPU-seconds in which its kernels ran."),
    "energy_joules_total": ("energy", "Its part of the GPU's energy."),
}

NUMA = {
    "total": "The NUMA node's memory.",
    "hugepages": "Memory set aside as hugepages.",
    "reserved": "Memory kept back from pods.",
    "allocatable": "What can be granted.",
    "assigned": "Memory granted to pods.",
    "free": "Allocatable memory that is not granted.",
}

# Each with the field of the meters that holds it, and its labels.
HELP = {
    "gpu_info": "1 for each GPU, with its model, driver, bus id, NUMA node, MIG mode and pool.",
    "gpu_memory_total_bytes": "The GPU's memory.",
    "gpu_memory_allocatable_bytes": "What can be granted: the total less the driver's reserve, in whole GiB.",
    "gpu_memory_assigned_bytes": "Memory granted to pods.",
    "gpu_compute_assigned_ratio": "Compute granted to pods.",
    **{f"gpu_{name}": text for name, text in GPU_READINGS.items()},
    "gpu_xid_errors_total": "Xid events since nearfit started, by code.",
    "gpu_healthy": "0 if the GPU is lost, fails its readings or has errors, else 1.",
    "gpus_missing": "GPUs that are on the PCI bus, but that the driver does not list.",
    "gpu_available": "1 if the GPU may take new grants, else 0.",
    "gpu_sample_age_seconds": "Time since the driver last answered for this GPU.",
    "gpu_samples_total": "Samples taken of this GPU.",
    "gpu_query_failing": "1 for each query that is unsupported, gives an error or gives an impossible value.",
    "gpu_processes_reliable": "0 if a process list failed or held an impossible PID, else 1.",
    "gpu_processes_unresolved": "Listed processes that have ended, changed PID or are out of our sight.",
    **{f"container_gpu_{name}": text for name, (_, text) in CONTAINER.items()},
    "container_gpu_limit_info": "1 for each grant, with what limits its memory and its compute.",
    **{f"numa_memory_{name}_bytes": text for name, text in NUMA.items()},
    "pod_numa_memory_assigned_bytes": "Host memory granted to the pod on the node.",
    "pod_numa_memory_used_bytes": "The pod's anonymous and file pages on the node.",
    "container_qrm_memory_bytes": "What QRM's caller is told, with the level and the set of nodes.",
    "pod_info": "1 for each pod, with those of its labels that --pod-labels allows.",
    "source_up": "1 if this source of facts is working, else 0.",
    "node_warnings": "Problems that 'nearfit status' and 'nearfit top' list.",
    "pods_waiting": "Pods on this node that wait for a grant.",
}
