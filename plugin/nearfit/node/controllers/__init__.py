"""What the node does on the API server: events, labels, the published state and evictions."""
