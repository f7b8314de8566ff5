"""The backend for real GPUs. NVML's calls have no timeout, so they run in a child process, the probe."""
