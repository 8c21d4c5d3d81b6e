"""Chip classification: preprocessing, views, the cascade and bundles. No sockets, threads or clocks."""
