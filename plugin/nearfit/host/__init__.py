"""Access to the host: NVML, sysfs, procfs, cgroups and CDI files."""
