"""Benchmarks. Each runs as `python -m benchmarks.NAME`."""

import os

# The baseline servers import onnxruntime without chipnode, which otherwise disables its telemetry.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
