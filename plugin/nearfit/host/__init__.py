"""The machine: NVML, sysfs, procfs, cgroups and CDI files."""
