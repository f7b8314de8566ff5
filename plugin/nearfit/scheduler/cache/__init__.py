"""The scheduler's cache of the cluster, with the reservations that it has made. It does no I/O."""
