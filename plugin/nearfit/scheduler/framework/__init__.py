"""Choosing a node: the cluster's books, the plugin framework and preemption. The node never imports this."""
