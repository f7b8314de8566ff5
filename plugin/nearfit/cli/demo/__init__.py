"""`nearfit demo`: the real plugin, on a machine and under a kubelet that are simulated."""
