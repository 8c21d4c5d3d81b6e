"""Calibration of held-out scores to masses, and selection of thresholds subject to error limits."""
