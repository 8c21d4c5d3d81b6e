"""Simulated chips and video for `demo`, `simulate` and the tests. No published metric is measured on them."""
