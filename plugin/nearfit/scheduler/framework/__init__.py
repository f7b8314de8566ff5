"""Chooses a node for a pod, through filter and score plugins and preemption. It does no I/O."""
