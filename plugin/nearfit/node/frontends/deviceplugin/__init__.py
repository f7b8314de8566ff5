"""The device-plugin front end: slices, NUMA memory and whole GPUs for a stock kubelet."""
