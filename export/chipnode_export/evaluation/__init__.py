"""Measuring, comparing and explaining bundles, through the same cascade that a node runs."""
