"""Observers, which run in a node's loop: status, metrics, samples, bundle reload and the systemd watchdog."""
