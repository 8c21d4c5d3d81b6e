"""Baseline levels that implement the two reference papers, for comparison."""
