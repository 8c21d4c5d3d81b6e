"""The ZeroMQ server that turns chips into decisions within a latency budget. The entry point is `node.Node`."""
