"""The operator's console: a separate process that subscribes to nodes and serves one read-only page."""
