"""Throughput and latency measurement for `chipnode bench`."""
