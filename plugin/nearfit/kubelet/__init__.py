"""The kubelet: registering with it, answering its calls, and reading its state files."""
