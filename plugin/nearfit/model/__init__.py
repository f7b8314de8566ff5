"""Devices, requests, allocations and the node's state, as immutable values. Nothing here does I/O."""
