"""Status messages and liveness monitoring."""
