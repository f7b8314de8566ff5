"""The HTTP extender that kube-scheduler calls."""
