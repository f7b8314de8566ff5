"""The exporter: it reports each container's GPU use as Prometheus metrics, and changes nothing."""
