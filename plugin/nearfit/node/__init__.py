"""The node plugin: its ledger, its checkpoint and what it says to the kubelet."""
