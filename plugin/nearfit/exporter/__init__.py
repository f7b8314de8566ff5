"""Who uses each GPU, as Prometheus metrics."""
