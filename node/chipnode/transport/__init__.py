"""ZeroMQ transport: sockets, CURVE keys, input adapters, and the `Publisher` and `Subscriber` clients."""
