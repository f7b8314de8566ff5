"""Real GPUs. NVML's calls take no timeout, so they run in a child process that can be abandoned."""
