"""Preprocessing that runs once for each chip, before any view."""
