"""Supervision of the processes of a site: a node, its feeds and its consumers."""
