"""Every call into NVML. Only the probe process imports these."""
