"""The dispatcher and the planners, on the API server."""
