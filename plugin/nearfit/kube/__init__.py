"""The API server: its client, the informer, events, evictions and leader election."""
