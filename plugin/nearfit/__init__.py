"""GPU slices and NUMA-local host memory for Kubernetes. Every module in this package is private."""

__version__ = "0.1.0"
