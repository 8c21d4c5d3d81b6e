"""The loop of `chipnode detect` and its sinks."""
