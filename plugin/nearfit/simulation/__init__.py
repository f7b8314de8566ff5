"""A simulated host and kubelet for the demo and the tests, and the replay of scheduling traces."""
