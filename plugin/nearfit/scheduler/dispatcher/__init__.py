"""Connects the dispatcher and the planners to the API server."""
