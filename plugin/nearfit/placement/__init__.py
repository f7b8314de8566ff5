"""The fit rule, GPU links, and the NUMA and QRM policies. Nothing here does I/O."""
